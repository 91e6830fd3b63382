"""The state of bitsandbytes' paged optimizers.

It lies in managed CUDA memory, but torch takes it for a CPU tensor. Each step prefetches it to the GPU,
and calls `exit(1)` if that fails, as it would for a copy in ordinary memory.
"""

from __future__ import annotations

import importlib
import weakref
from collections import defaultdict
from typing import Any

import torch

from colabguard.transfer.adapters import memory
from colabguard.transfer.buffers.regions import Region

gpu_of: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by storage
# bitsandbytes cannot free this memory, and a child makes a copy for each cell. So it is used again.
_unused: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)


def note(tensor: torch.Tensor) -> None:
    if vars(tensor).get("is_paged"):
        gpu_of[tensor.untyped_storage()] = vars(tensor).get("page_deviceid") or 0


def empty_storage(size: int, gpu: int) -> Any:
    if _unused[size, gpu]:
        block = _unused[size, gpu].pop()
    else:
        get_paged = importlib.import_module("bitsandbytes.functional").get_paged
        block = get_paged(size, dtype=torch.uint8, device=torch.device("cuda", gpu))
    buffer = Region(block.data_ptr(), size, block).buffer()
    weakref.finalize(buffer, _unused[size, gpu].append, block)
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    gpu_of[storage] = gpu
    return storage


def new_storage(where: Any, size: int, gpu: int) -> Any:
    storage = empty_storage(size, gpu)
    memory.settle(where, storage, Region(storage.data_ptr(), size, storage))
    return storage
