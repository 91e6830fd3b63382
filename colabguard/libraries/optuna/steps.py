"""Child process: recognise a trial of Optuna."""

from __future__ import annotations

import sys
from types import FrameType

from colabguard.child import frames
from colabguard.child.steps.support import StepSupport, Trial
from colabguard.libraries.optuna import compat


class Trials(StepSupport):
    """Finds the trial that `optimize` runs, or that the user's own loop got from `study.ask()`."""

    def trial_in(self, frame: FrameType) -> Trial | None:
        is_runner = compat.runs_a_trial(frame)
        if not (is_runner or frames.is_users(frame)):
            return None
        for value in frames.variables_of(frame).values():
            is_trial = issubclass(type(value), sys.modules["optuna"].trial.Trial)
            if is_trial and (is_runner or compat.is_running(value)):
                return Trial((value.study.study_name, value.number), f"Trial {value.number}")
        return Trial(frame, "A trial") if is_runner else None


STEPS = Trials()
