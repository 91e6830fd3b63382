"""Child process: what about a step may explain that it was not finite."""

from __future__ import annotations

import math
from typing import Any

import torch

from colabguard.child import frames
from colabguard.child.scene.naming import names_around
from colabguard.libraries.torch.values import is_dense
from colabguard.log import BestEffort
from colabguard.model.findings import Circumstances

_IGNORED = -100  # the label that torch's losses leave out


def circumstances_of(
    optimizers: list[Any], inputs: list[torch.Tensor], *, was_skipped: bool
) -> Circumstances:
    with BestEffort("looking at the step"):
        rates = {
            float(group["lr"])
            for optimizer in optimizers
            for group in optimizer.param_groups
            if group.get("lr") is not None
        }
        scales = [
            float(each.abs().max())
            for each in inputs
            if is_dense(each) and each.is_floating_point() and each.numel()
        ]
        named = [*names_around(list(frames.outward())[::-1]), *(("labels", each) for each in inputs)]
        ignored = next((name for name, value in named if _is_all_ignored(value)), None)
        return Circumstances(
            sorted(filter(math.isfinite, rates)),
            max(filter(math.isfinite, scales), default=None),
            ignored,
            was_skipped,
        )
    return Circumstances()


def _is_all_ignored(value: Any) -> bool:
    return (
        is_dense(value)
        and value.dtype is torch.int64
        and value.numel() > 0
        and bool((value == _IGNORED).all())
    )
