"""All that colabguard asks of a GPU. Nothing here starts CUDA in a process that has not used it.

Device memory crosses by host copy: CUDA's own IPC would tie the notebook's tensors to the life of
the child, and let a faulty child write to them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch

from colabguard.libraries.torch import compat
from colabguard.log import BestEffort, OptionalFeature
from colabguard.model.errors import CannotCross, describe
from colabguard.model.units import MIB, size_text
from colabguard.transfer.buffers.devices import Devices
from colabguard.transfer.buffers.regions import Region

_CONTEXT = 500 * MIB  # what a second process takes before its first tensor


def is_started() -> bool:
    """`is_available()` would itself start the driver."""
    return bool(torch.cuda.is_initialized())


def visible_count() -> int:
    """How many GPUs this process may use. torch asks NVML, which does not start the driver."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")  # for a torch that was built without CUDA
    return torch.cuda.device_count() or sum(name.strip().isdigit() for name in listed)


def is_capturing() -> bool:
    """Reading a value while a CUDA graph is being captured would ruin the capture."""
    try:
        return is_started() and torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        return False


def versions() -> dict[str, str]:
    found = {"CUDA": torch.version.cuda or "none", "cuDNN": "none", "GPU": "none used"}
    with BestEffort("reading cuDNN's version"):
        found["cuDNN"] = compat.cudnn_version() or "none"
    with BestEffort("naming the GPUs"):
        if is_started():
            found["GPU"] = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    return found


class DeviceRegion(Region):
    """Part of a storage that is not in host memory. `owner` is the storage."""

    def _bytes(self) -> Any:
        start = self.address - self.owner.data_ptr()
        return torch.empty(0, dtype=torch.uint8, device=self.owner.device).set_(
            self.owner, start, (self.size,), (1,)
        )

    def on_host(self) -> Region:
        host = self._bytes().cpu()
        return Region(host.data_ptr(), self.size, host)

    def copy_from(self, source: Region) -> None:
        if source.size:
            self._bytes().copy_(torch.frombuffer(source.buffer(), dtype=torch.uint8))


class Cuda(Devices):
    """The GPUs that torch drives through CUDA."""

    def in_use(self) -> int:
        return max(1, torch.cuda.device_count()) if is_started() else 0

    def check_room(self, regions: Iterable[Region], *, first_use: bool) -> None:
        if not is_started():
            return
        needed: dict[str, int] = {}
        for region in regions:
            if region.device and region.device.startswith("cuda"):
                needed[region.device] = needed.get(region.device, _CONTEXT * first_use) + region.size
        torch.cuda.empty_cache()
        for device, size in needed.items():
            if size > (free := torch.cuda.mem_get_info(device)[0]):
                raise CannotCross(
                    f"The child's copy needs {size_text(size)} on {device}, and {size_text(free)} is free. "
                    "Move these variables to the CPU first, and to the GPU inside the guarded cell. "
                    "After `%guard all`, a model exists only once."
                )

    def failure(self) -> str | None:
        """The cell's exception cannot tell whether the context is dead: cuBLAS errors mask asserts."""
        try:
            if is_started():
                torch.cuda.synchronize()
        except RuntimeError as error:
            return describe(error)
        return None

    def memory_in_use(self) -> int:
        with BestEffort("reading the GPU's memory"):
            return sum(map(torch.cuda.memory_reserved, range(self.in_use())))
        return 0

    def release(self) -> None:
        if is_started():
            with BestEffort("clearing cuBLAS' workspaces"):
                compat.clear_cublas_workspaces()
            with OptionalFeature("The idle child still holds its cache of GPU memory"):
                torch.cuda.empty_cache()


DEVICES = Cuda()
