"""Child process: find the sample that holds a value, in a batch as its loader gave it."""

from __future__ import annotations

import math
import weakref
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import torch

from colabguard.child.program.reach import is_users_function, reach, words_of
from colabguard.libraries.torch.values import is_dense
from colabguard.model.units import MIB

_MOST_HELD, _MOST_PARTS = 64 * MIB, 16
_REORDERS = {
    "sort",
    "sorted",
    "argsort",
    "sort_by_length",
    "shuffle",
    "randperm",
    "flip",
    "reverse",
    "reversed",
}


class GivenBatch:
    """The tensors of one batch. Those in host memory are held, as the loop may keep only a GPU's copy."""

    def __init__(self, batch: Any, loader: Any, *, batches_held: int) -> None:
        self._loader, self._held = loader, list[torch.Tensor]()
        self._tensors, room = list[weakref.ref[torch.Tensor]](), _MOST_HELD // batches_held
        for tensor in _tensors_in(batch, 2):
            self._tensors.append(weakref.ref(tensor))
            if tensor.is_cpu and tensor.grad_fn is None and tensor.nbytes <= room:
                self._held.append(tensor)
                room -= tensor.nbytes

    def row_with(self, value: float, failing: Any, size: int) -> int | None:
        """A `RowFinder`. None unless the answer is clear."""
        if not is_dense(failing):
            return None
        collate = getattr(self._loader(), "collate_fn", None)
        if any(
            is_users_function(obj) and words_of(obj.__code__) & _REORDERS for _, obj in reach([("", collate)])
        ):
            return None
        rows = set()
        for tensor in (tensor for held in self._tensors if (tensor := held()) is not None):
            if tensor.shape[:1] == (size,) and _may_have_become(tensor, failing):
                places = (tensor.isnan() if math.isnan(value) else tensor == value).nonzero()
                may_be_by_column = (
                    tensor.shape[1:2] == (size,) and collate is not torch.utils.data.default_collate
                )
                rows |= {
                    None if may_be_by_column and len(set(at[:2])) > 1 else at[0] for at in places[:1].tolist()
                }
        return rows.pop() if len(rows) == 1 else None


def _may_have_become(given: torch.Tensor, failing: torch.Tensor) -> bool:
    """A sequence may have been flattened, or shifted by one. Plain labels may only have been reordered."""
    if given.dim() == 1 and not failing.is_floating_point():
        return sorted(given.tolist()) == sorted(failing.flatten().tolist())
    return failing.numel() <= given.numel() <= 2 * failing.numel()


def _tensors_in(batch: Any, depth: int) -> Iterator[torch.Tensor]:
    cls = type(batch)
    if cls is torch.Tensor:
        yield from [batch] if is_dense(batch) else []
    elif depth and issubclass(cls, UserDict):  # as a tokenizer's batch is
        yield from _tensors_in(vars(batch).get("data"), depth)
    elif depth and cls in (list, tuple, dict) and len(batch) <= _MOST_PARTS:
        for part in batch.values() if cls is dict else batch:
            yield from _tensors_in(part, depth - 1)
