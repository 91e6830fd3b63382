"""Optuna: recognise a trial of a sweep."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from colabguard.code import frames
from colabguard.compat.frames import variables_of
from colabguard.plugins.training import StepSupport, Trial


def runs_a_trial(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("optuna.study._optimize", "_run_trial")


def is_running(trial: Any) -> bool:
    return not trial.storage.get_trial(trial._trial_id).state.is_finished()


class Trials(StepSupport):
    """Step support for the trial that `optimize` runs, or that a user's loop got from `study.ask()`."""

    def trial_in(self, frame: FrameType) -> Trial | None:
        is_runner = runs_a_trial(frame)
        if not (is_runner or frames.is_users(frame)):
            return None
        for value in variables_of(frame).values():
            is_trial = issubclass(type(value), sys.modules["optuna"].trial.Trial)
            if is_trial and (is_runner or is_running(value)):
                return Trial((value.study.study_name, value.number), f"Trial {value.number}")
        return Trial(frame, "A trial") if is_runner else None


STEPS = Trials()
