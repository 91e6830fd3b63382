"""Child process: find the op that changed a tensor which backward still needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from colabguard.child import frames
from colabguard.libraries.torch import compat, culprits
from colabguard.libraries.torch.replay.lines import current_line
from colabguard.model.findings import Finding


class Writes(compat.dispatch_mode_class()):  # type: ignore[misc]
    """Tells of each op that brings a tensor of the right sizes to the version that autograd complains of."""

    supports_higher_order_operators = True

    def __init__(self, message: str, tell: Callable[[Finding], None]) -> None:
        super().__init__()
        self._wanted, self._tell = culprits.changed_tensor(message), tell

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(compat.schema_of(op), "is_mutable", False) and args and not compat.is_in_backward():
            for tensor in compat.tree_leaves(args[0]):
                # Autograd counts the change once the op has returned.
                if isinstance(tensor, torch.Tensor) and not tensor.is_inference():
                    self._compare(op, sorted(tensor.shape), compat.version_of(tensor) + 1)
        return op(*args, **(kwargs or {}))

    def _compare(self, op: Any, sizes: list[int], version: int) -> None:
        if (sizes, version) == self._wanted and (line := current_line()):
            text = frames.source_of(line.file).split("\n")[line.line - 1].strip()
            self._tell(Finding(f"{op.name().partition('.')[0]} changed it in place, in `{text}`."))
