"""Child process: what a library that runs loops or sweeps can say about them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from colabguard.plugins import ExtensionPoint


class Trial(NamedTuple):
    """One trial of a hyperparameter sweep."""

    key: object  # tells it from the next
    name: str


class StepSupport:
    """What one library knows about the steps that it runs. A library provides it as `STEPS`."""

    def has_no_loops(self, file: str) -> bool:
        """Is this one of its files in which `step` or `epoch` never counts a training loop?"""
        return False

    def outer_counters(self, counters: dict[str, Any], scope: Mapping[str, Any]) -> dict[str, Any]:
        """Counters to show before those of a frame of the library, given the frame's variables."""
        return {}

    def trial_in(self, frame: FrameType) -> Trial | None:
        """The trial of a sweep that this frame runs. A trial may diverge, and that must not stop the cell."""
        return None


step_support = ExtensionPoint[StepSupport]("steps", without_it="The steps of {} are not seen")


@dataclass
class TrialRunner(StepSupport):
    """For a library of which one function runs each trial."""

    module: str
    function: str

    def trial_in(self, frame: FrameType) -> Trial | None:
        runs_one = (frame.f_globals.get("__name__"), frame.f_code.co_name) == (self.module, self.function)
        return Trial(frame, "A trial") if runs_one else None
