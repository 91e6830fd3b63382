"""Walk autograd graphs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from colabguard.libraries.torch import compat


def nodes_behind(tensors: Iterable[Any], most: float = math.inf) -> Iterator[Any]:
    """The nodes of their autograd graphs, each once."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set[Any]()
    while pending and len(seen) < most:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def kept_by(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that a node keeps alive."""
    yield from (tensor for _, tensor in compat.saved_tensors(node))
    if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
        yield leaf
