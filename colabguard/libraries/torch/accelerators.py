"""The kinds of accelerator that torch drives, each through its module, such as `torch.cuda`.

Nothing here starts one that this process has not used. A function that a module lacks turns off only
what needs it.
"""

from __future__ import annotations

from typing import Any

import torch

from colabguard.libraries.torch import compat
from colabguard.log import BestEffort


def modules() -> dict[str, Any]:
    """Return torch's module for each type of accelerator, keyed by that type."""
    kinds = ("cuda", "xpu", compat.added_device_type())
    return {kind: module for kind in kinds if (module := vars(torch).get(kind)) is not None}


def ask(device: str | torch.device, function: str, *arguments: Any) -> Any:
    """Call a function of the device's module, or return None if the module lacks it."""
    found = getattr(vars(torch).get(str(device).partition(":")[0]), function, None)
    return found(*arguments) if found else None


def started() -> list[str]:
    """Return the types of device that this process has started.

    `is_available()` would itself start the driver.
    """
    return [kind for kind in modules() if ask(kind, "is_initialized")]


def all_of(kind: str) -> list[torch.device]:
    return [torch.device(kind, index) for index in range(max(1, ask(kind, "device_count") or 0))]


def in_use() -> list[torch.device]:
    """Return the current devices, and those that hold memory.

    Probing any other would make a context on it.
    """
    return [
        device
        for kind in started()
        for device in all_of(kind)
        if device.index == (ask(kind, "current_device") or 0) or ask(device, "memory_reserved", device)
    ]


def synchronize() -> None:
    for device in in_use():
        ask(device, "synchronize", device)


def provider() -> str | None:
    """Return the package that has added a type of device, as `torch_npu` does, or None."""
    function = getattr(modules().get(compat.added_device_type()), "is_available", None)
    package = str(getattr(function, "__module__", None) or "__main__").partition(".")[0]
    return None if package == "__main__" else package


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. Reading a value then would ruin the capture."""
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:
        return False


def versions() -> dict[str, str]:
    found = {"CUDA": torch.version.cuda or "none", "cuDNN": "none", "GPU": "none used"}
    with BestEffort("reading cuDNN's version"):
        found["cuDNN"] = compat.cudnn_version() or "none"
    with BestEffort("naming the GPUs"):
        devices = [device for kind in started() for device in all_of(kind)]
        names = [ask(device, "get_device_name", device) or str(device) for device in devices]
        found["GPU"] = ", ".join(names) or found["GPU"]
    return found
