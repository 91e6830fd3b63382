"""Follow which samples are in each batch of a DataLoader, and find the one that holds a value."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import torch

from colabguard.compat.bytecode import words_of
from colabguard.libraries.torch import compat
from colabguard.libraries.torch.scene.values import is_dense
from colabguard.model.units import MIB
from colabguard.transfer.graph.reach import is_users_function, reach
from colabguard.watch.scene import batches
from colabguard.watch.scene.batches import Draws

_MOST_HELD = 64 * MIB
_MOST_PARTS = 16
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


_passes: weakref.WeakKeyDictionary[Any, Draws] = weakref.WeakKeyDictionary()  # by iterator
_DRAWS_AHEAD = "accelerate.data_loader"  # whose loaders hold one batch back, to know the last


class GivenBatch:
    """The tensors of one batch. Those in host memory are held, as the loop may keep only a GPU's copy."""

    def __init__(self, batch: Any, loader: Any, *, batches_held: int) -> None:
        self._loader = loader
        self._held = list[torch.Tensor]()
        self._tensors = list[weakref.ref[torch.Tensor]]()
        room = _MOST_HELD // batches_held
        for tensor in _tensors_in(batch, 2):
            self._tensors.append(weakref.ref(tensor))
            if tensor.is_cpu and tensor.grad_fn is None and tensor.nbytes <= room:
                self._held.append(tensor)
                room -= tensor.nbytes

    def row_with(self, value: float, failing: Any, size: int) -> int | None:
        """Return the row of this batch that holds a value, or None unless the answer is clear.

        This is a `RowFinder`.
        """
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
    """Return whether the failing tensor may have been made from one that the loader gave.

    A sequence may have been flattened, or shifted by one. Plain labels may only have been reordered.
    """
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


def install() -> list[Any]:
    """Wrap the methods of loaders' iterators to follow their batches, and return the wrappers."""
    wrappers: list[Any] = []

    def noted(wrap: Any) -> Any:
        def make(real: Any) -> Any:
            wrapper = wrap(real)
            wrappers.append(wrapper)
            return functools.wraps(real)(wrapper)

        return make

    compat.wrap_draws(noted(_starting), noted(_giving))
    compat.wrap_next_index(noted(_asking))
    return wrappers


def _starting(real: Any) -> Any:
    def start(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(loader, "in_order", True):
            _passes[iterator] = Draws(weakref.ref(loader))
        return real(iterator, loader, *args, **kwargs)

    return start


def _asking(real: Any) -> Any:
    def next_index(iterator: Any) -> Any:
        indices = real(iterator)
        if draws := _passes.get(iterator):
            draws.asked.append(indices)
        return indices

    return next_index


def _giving(real: Any) -> Any:
    def give(iterator: Any) -> Any:
        if (draws := _passes.get(iterator)) is None:
            return real(iterator)
        if draws.is_loading and draws.asked:  # the last one raised, and the loop goes on
            draws.asked.popleft()
        if not draws.given:
            draws.lag = int(sys._getframe(1).f_globals.get("__name__") == _DRAWS_AHEAD)
        batches.note_draw(draws)
        draws.is_loading = True
        if not draws.lag:
            draws.finders.clear()
        try:
            batch = real(iterator)
        except StopIteration:
            if not draws.lag:
                batches.note_end(draws)
            draws.is_loading = False
            draws.lag = 0
            raise
        draws.is_loading = False
        draws.given.extend([draws.asked.popleft()] if draws.asked else [])
        with compat.without_function_modes():
            given = GivenBatch(batch, draws.loader, batches_held=(draws.lag and draws.finders.maxlen) or 1)
        draws.finders.append(given.row_with)
        return batch

    return give
