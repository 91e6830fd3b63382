"""All that colabguard asks of a GPU. Nothing here starts CUDA in a process that has not used it.

Device memory crosses by host copy: CUDA's own IPC would tie the notebook's tensors to the life of
the child, and let a faulty child write to them.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

from colabguard.model.errors import CannotCross, describe
from colabguard.model.units import MIB, size_text
from colabguard.transfer.regions import Region

NO_GPU = "none used"
_CONTEXT = 500 * MIB  # what a second process takes before its first tensor


def _cuda() -> Any:
    """`torch.cuda` if this process has started it. `is_available()` would itself start the driver."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def in_use() -> bool:
    return _cuda() is not None


def count() -> int:
    """How many GPUs this process may use. torch asks NVML, which does not start the driver."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")  # for a torch that was built without CUDA
    return int(sys.modules["torch"].cuda.device_count()) or sum(name.strip().isdigit() for name in listed)


class DeviceRegion(Region):
    """Part of a storage that is not in host memory. `owner` is the storage."""

    def _bytes(self) -> Any:
        import torch

        start = self.address - self.owner.data_ptr()
        return torch.empty(0, dtype=torch.uint8, device=self.owner.device).set_(
            self.owner, start, (self.size,), (1,)
        )

    def on_host(self) -> Region:
        host = self._bytes().cpu()
        return Region(host.data_ptr(), self.size, host)

    def copy_from(self, source: Region) -> None:
        import torch

        if source.size:
            self._bytes().copy_(torch.frombuffer(source.buffer(), dtype=torch.uint8))


def failure() -> str | None:
    """Why the context is dead, or None. The exception cannot tell: cuBLAS errors mask asserts."""
    try:
        if cuda := _cuda():
            cuda.synchronize()
    except RuntimeError as error:
        return describe(error)
    return None


def memory_in_use() -> int:
    with contextlib.suppress(Exception):
        if cuda := _cuda():
            return sum(cuda.memory_reserved(index) for index in range(cuda.device_count()))
    return 0


def release() -> None:
    """Hand the cached blocks back to the driver, for the other process to use."""
    with contextlib.suppress(Exception):
        if cuda := _cuda():
            sys.modules["torch"]._C._cuda_clearCublasWorkspaces()
            cuda.empty_cache()


def check_room(regions: Iterable[Region], *, first_use: bool) -> None:
    needed: dict[str, int] = {}
    for region in regions:
        if region.device and region.device.startswith("cuda"):
            needed[region.device] = needed.get(region.device, _CONTEXT * first_use) + region.size
    if cuda := _cuda():
        cuda.empty_cache()
        for device, size in needed.items():
            if size > (free := cuda.mem_get_info(device)[0]):
                raise CannotCross(
                    f"The child's copy needs {size_text(size)} on {device}, and {size_text(free)} is free. "
                    "Move these variables to the CPU first, and to the GPU inside the guarded cell."
                )


def versions() -> dict[str, str]:
    torch = sys.modules["torch"]
    found = {"CUDA": torch.version.cuda or "none", "cuDNN": "none", "GPU": NO_GPU}
    with contextlib.suppress(Exception):
        major, minor, patch = torch._C._cudnn.getCompileVersion()
        found["cuDNN"] = f"{major}.{minor}.{patch}"
    with contextlib.suppress(Exception):
        if cuda := _cuda():
            found["GPU"] = ", ".join(cuda.get_device_name(index) for index in range(cuda.device_count()))
    return found


def read_generators() -> dict[Any, Any]:
    if cuda := _cuda():
        return {index: bytes(state.tolist()) for index, state in enumerate(cuda.get_rng_state_all())}
    # Until CUDA starts, `manual_seed` only queues a function that holds the seed.
    queued = [call for call in sys.modules["torch"].cuda._lazy_seed_tracker.get_calls() if call]
    return {"cuda seed": queued[-1][0].__closure__[0].cell_contents} if queued else {}


def write_generator(key: Any, state: Any) -> None:
    torch = sys.modules["torch"]
    if key == "cuda seed":
        torch.cuda.manual_seed_all(state)
    else:
        torch.cuda.init()  # or a queued seed would later overwrite the state
        torch.cuda.set_rng_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"), key)


def is_capturing() -> bool:
    """Reading a value while a CUDA graph is being captured would ruin the capture."""
    try:
        return bool((cuda := _cuda()) and cuda.is_current_stream_capturing())
    except RuntimeError:
        return False
