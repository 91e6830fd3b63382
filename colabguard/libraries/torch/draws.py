"""Child process: follow which indices are in the batches that each DataLoader gives."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from colabguard.child.scene import batches
from colabguard.child.scene.batches import Draws
from colabguard.libraries.torch import compat
from colabguard.libraries.torch.rows import GivenBatch

_passes: weakref.WeakKeyDictionary[Any, Draws] = weakref.WeakKeyDictionary()  # by iterator
_DRAWS_AHEAD = "accelerate.data_loader"  # whose loaders hold one batch back, to know the last


def install() -> list[Any]:
    """Returns our wrappers."""
    wrappers: list[Any] = []

    def noted(wrap: Any) -> Any:
        def make(real: Any) -> Any:
            wrappers.append(wrapper := wrap(real))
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
            draws.is_loading, draws.lag = False, 0
            raise
        draws.is_loading = False
        draws.given.extend([draws.asked.popleft()] if draws.asked else [])
        with compat.without_function_modes():
            given = GivenBatch(batch, draws.loader, batches_held=(draws.lag and draws.finders.maxlen) or 1)
        draws.finders.append(given.row_with)
        return batch

    return give
