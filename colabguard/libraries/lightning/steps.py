"""Child process: name a step of Lightning by its epoch too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from colabguard.child.steps.support import StepSupport


class Epochs(StepSupport):
    """Lightning's loop counts batches, and keeps the epoch on its trainer."""

    def outer_counters(self, counters: dict[str, Any], scope: Mapping[str, Any]) -> dict[str, Any]:
        if "batch_idx" in counters and hasattr(trainer := scope.get("trainer"), "current_epoch"):
            return {"epoch": trainer.current_epoch}  # type: ignore[union-attr]
        return {}


STEPS = Epochs()
