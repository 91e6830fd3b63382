"""State dicts for `torch.load`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from colabguard.libraries.torch import compat
from colabguard.transfer.snapshots.export import Exporter


class StateDicts(Exporter):
    """Writes modules, optimizers and lone parameters, with their tensors on the CPU."""

    def takes(self, value: Any, *, is_variable: bool) -> bool:
        if issubclass(type(value), torch.Tensor):
            return bool(is_variable and value.requires_grad and value.is_leaf)
        return issubclass(type(value), torch.nn.Module | torch.optim.Optimizer)

    def save(self, found: dict[str, Any], path: Path) -> None:
        states = {
            name: value if isinstance(value, torch.Tensor) else value.state_dict()
            for name, value in found.items()
        }
        torch.save(compat.tree_map(_on_cpu, states), path)


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


EXPORT = StateDicts()
