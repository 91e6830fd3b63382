"""Child process: describe tensors."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch

from colabguard.child.values import ValueSupport, Weight
from colabguard.libraries.torch import culprits
from colabguard.libraries.torch.graphs import kept_by, nodes_behind

_MOST_NODES = 2000
_PER_NODE = 500  # bytes


def _graph(tensor: Any) -> tuple[int, int]:
    """The nodes of a tensor's autograd graph, and the bytes that they keep."""
    nodes = list(nodes_behind([tensor], _MOST_NODES))
    kept = (
        saved for node in nodes for saved in kept_by(node) if type(saved) is torch.Tensor and is_dense(saved)
    )
    return len(nodes), sum({saved.data_ptr(): saved.nbytes for saved in kept}.values())


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Is it a tensor whose values lie in one block of memory?"""
    tensor: Any = value
    return (
        issubclass(type(value), torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


class Tensors(ValueSupport):
    """Describes tensors."""

    def weigh(self, value: Any) -> Weight | None:
        if not (is_dense(value) and type(value).__module__.startswith("torch")):
            return None
        nodes, saved = _graph(value) if value.grad_fn is not None else (0, 0)
        return Weight(value.nbytes + saved + _PER_NODE * nodes, nodes)

    def sample(self, value: Any) -> object | None:
        return value.reshape(-1)[:: 1 + value.numel() // 1000].tolist() if is_dense(value) else None

    def culprit(self, error: BaseException) -> str | None:
        return culprits.from_traceback(error)


VALUES = Tensors()
