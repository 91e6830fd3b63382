"""Child process: recognise one trial of a hyperparameter sweep.

A trial may diverge, and the sweep is there to find out which ones do. So a NaN in a trial is no
reason to stop the cell.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

from colabguard.child import frames
from colabguard.child.drawing import is_a

# The function, by its module, that runs one trial.
_TRIAL_RUNNERS = {
    ("optuna.study._optimize", "_run_trial"),
    ("hyperopt.base", "evaluate"),
    ("sklearn.model_selection._validation", "_fit_and_score"),
}


def current_trial(stack: list[FrameType]) -> tuple[object, str] | None:
    """What tells the running trial from the next, and how to refer to it. None outside a sweep."""
    for frame in stack:
        is_runner = (frame.f_globals.get("__name__"), frame.f_code.co_name) in _TRIAL_RUNNERS
        if is_runner or frames.is_users(frame):  # the user's own loop may call `study.ask()`
            values: list[Any] = list(frames.variables_of(frame).values())
            trials = [value for value in values if is_a(value, "optuna.trial", "Trial")]
            if trial := next((trial for trial in trials if is_runner or _is_running(trial)), None):
                return (trial.study.study_name, trial.number), f"Trial {trial.number}"
            if is_runner:
                return frame, "A trial"
    return None


def _is_running(trial: Any) -> bool:
    return not trial.storage.get_trial(trial._trial_id).state.is_finished()
