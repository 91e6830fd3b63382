"""Private names of Optuna."""

from __future__ import annotations

from types import FrameType
from typing import Any


def runs_a_trial(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("optuna.study._optimize", "_run_trial")


def is_running(trial: Any) -> bool:
    return not trial.storage.get_trial(trial._trial_id).state.is_finished()
