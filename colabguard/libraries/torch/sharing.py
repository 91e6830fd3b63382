"""The memory of a tensor after `share_memory_()`."""

from __future__ import annotations

from colabguard.libraries.torch import compat
from colabguard.transfer.buffers.regions import Region
from colabguard.transfer.buffers.sharing import SharedMemory


def _allocate(size: int) -> Region | None:
    try:
        storage = compat.shared_storage(size)
    except RuntimeError:  # /dev/shm is full
        return None
    return Region(storage.data_ptr(), size, storage)


SHARING = SharedMemory("torch", "/dev/shm/torch_", _allocate)
