"""The bytes of a storage on a device. They are read as seldom as possible.

They cross by host copy: CUDA's own IPC would tie the notebook's tensors to the life of the child, and
let a faulty child write to them.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from typing import Any

import torch

from colabguard.libraries.torch import accelerators, compat
from colabguard.log import BestEffort
from colabguard.model.units import MIB
from colabguard.transfer.buffers.mailboxes import LARGE
from colabguard.transfer.buffers.regions import Region

_ROW = 4096  # words that are summed into one
_MOST_KEPT = 64 * MIB
# The last host copy of each small storage, with its checksum. None for one that has been seen to change.
_kept: weakref.WeakKeyDictionary[Any, tuple[str, Region] | None] = weakref.WeakKeyDictionary()


class DeviceRegion(Region):
    """A part of a storage that is not in host memory. `owner` is the storage."""

    def _as(self, dtype: torch.dtype) -> torch.Tensor:
        start = self.address - self.owner.data_ptr()
        width = dtype.itemsize
        tensor = torch.empty(0, dtype=dtype, device=self.owner.device)
        return tensor.set_(self.owner, start // width, (self.size // width,), (1,))

    def _synchronize(self) -> None:
        """Wait for the device, as another stream may still be writing."""
        accelerators.ask(self.owner.device, "synchronize", self.owner.device)

    def on_host(self) -> Region:
        """Return a host copy of the bytes. That of a small storage is reused while it is unchanged.

        Frozen biases and norms are in every snapshot of a model, and are read for the first only.
        """
        storage = self.owner
        if self.size >= LARGE or self.size != storage.nbytes() or _kept.get(storage, ...) is None:
            return self._read()
        checksum = self.checksum()
        if kept := _kept.get(storage):
            if kept[0] == checksum:
                return kept[1]
            _kept[storage] = None
            return self._read()
        host = self._read()
        if checksum and _Budget.spend(host):
            _kept[storage] = checksum, host
        return host

    def _read(self) -> Region:
        self._synchronize()
        host = self._as(torch.uint8).cpu()
        return Region(host.data_ptr(), self.size, host)

    def copy_from(self, source: Region) -> None:
        if source.size:
            self._as(torch.uint8).copy_(torch.frombuffer(source.buffer(), dtype=torch.uint8))

    def checksum(self) -> str | None:
        """Return a checksum that is computed on the device, or None if the region is empty or that fails.

        A tensor's `_version` would not do: it misses fused optimizers and BatchNorm's statistics.
        """
        if not self.size:
            return None
        self._synchronize()
        is_aligned = self.size % 4 == 0 and self.address % 4 == 0
        with BestEffort("a checksum on the device"), compat.without_function_modes():  # it may be full
            total = _weighted_sum(self._as(torch.int32 if is_aligned else torch.uint8))
            return f"{self.size:x}-{total % (1 << 64):016x}"
        return None


class _Budget:
    """The host memory that the kept copies take."""

    spent = 0

    @classmethod
    def spend(cls, copy: Region) -> bool:
        """Charge a copy to the budget until it is freed. Return False if there is not enough left."""
        if cls.spent + copy.size > _MOST_KEPT:
            return False
        cls.spent += copy.size
        weakref.finalize(copy.owner, cls._refund, copy.size)
        return True

    @classmethod
    def _refund(cls, size: int) -> None:
        cls.spent -= size


@functools.cache
def _weights(level: int) -> torch.Tensor:
    """Return the weights for one level of the hash.

    They are random, and the same in every process: checkpoints and snapshots store these checksums.
    """
    noise = hashlib.shake_128(b"colabguard %d" % level).digest(8 * _ROW)
    return torch.frombuffer(bytearray(noise), dtype=torch.int64)


def _weighted_sum(words: torch.Tensor, level: int = 0) -> int:
    """Return a multilinear hash of some 32-bit words.

    Each row of words is multiplied by 64-bit weights and summed, and then the same is done to the sums. A
    change goes unseen with a chance of about 2^-32 at worst, if it only flips signs, and 2^-60 as a rule.
    """
    weights = _weights(level)[: len(words)].to(words.device)
    whole = len(words) // len(weights) * len(weights)
    rows = words[:whole].view(-1, len(weights))
    # A part's products take twice its size, on a device that may be nearly full.
    sums = [(part * weights).sum(1) for part in rows.split(min(max(16, len(rows) // 32), 512))]
    if whole < len(words):
        sums.append((words[whole:] * weights[: len(words) - whole]).sum(0, keepdim=True))
    joined = torch.cat(sums) if len(sums) > 1 else sums[0]
    return int(joined.item()) if len(joined) == 1 else _weighted_sum(joined.view(torch.int32), level + 1)
