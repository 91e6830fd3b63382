"""Child process: have a DataLoader pass over batches without loading them.

The sampler still gives their indices, so the order stays. In the cell's own process the random state is
put back afterwards, but a worker's goes on from batch to batch. So each worker loads the first of its
batches, and passes over the others only if that drew no random number.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from colabguard.libraries.torch import compat
from colabguard.transfer import process_settings

# By the id of a batch sampler: how many batches to pass over, and how many each iterator has.
_wanted: dict[int, tuple[int, Counter[int]]] = {}


class _Unwanted(list[Any]):
    """The indices of a batch that will be dropped."""


def skip_loading(loader: Any, count: int) -> Callable[[], object] | None:
    """Returns what ends it, or None if the loader's own code may look at its batches."""
    iterate = type(loader).__iter__
    is_known = (
        iterate is torch.utils.data.DataLoader.__iter__ or iterate.__qualname__ == "DataLoaderShard.__iter__"
    )
    if not is_known or loader.batch_sampler is None or not getattr(loader, "in_order", True):
        return None
    _install()
    _wanted[key := id(loader.batch_sampler)] = count, Counter()
    return functools.partial(_wanted.pop, key, None)


@functools.cache
def _install() -> None:
    compat.wrap_next_index(_marking)
    compat.wrap_fetch(_skipping)


def _marking(real: Any) -> Any:
    @functools.wraps(real)
    def next_index(iterator: Any) -> Any:
        indices = real(iterator)
        if wanted := _wanted.get(id(compat.batch_sampler_of(iterator))):
            count, passed = wanted
            passed[id(iterator)] += 1
            if passed[id(iterator)] <= count and type(indices) is list:
                return _Unwanted(indices)
        return indices

    return next_index


def _skipping(real: Any) -> Any:
    @functools.wraps(real)
    def fetch(fetcher: Any, indices: Any) -> Any:
        if type(indices) is not _Unwanted:
            return real(fetcher, indices)
        if torch.utils.data.get_worker_info() is not None and vars(fetcher).get("is_random", True):
            before = process_settings.capture(process_settings.GENERATORS)
            real(fetcher, list(indices))
            has_drawn = process_settings.capture(process_settings.GENERATORS) != before
            fetcher.is_random = has_drawn or "is_random" in vars(fetcher)
        return None

    return fetch
