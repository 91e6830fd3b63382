"""By default, have CUDA_LAUNCH_BLOCKING on only while one GPU is visible.

With it, one thread that drives several GPUs deadlocks, as in DataParallel. Subprocesses inherit it.
"""

from __future__ import annotations

import functools
import glob
import os
from typing import Any

from colabguard.transfer.buffers.devices import devices_in_use

_BLOCKING = "CUDA_LAUNCH_BLOCKING"
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def _count_gpus(visible: str | None) -> int:
    """Count the visible GPUs without any library, and without starting the driver."""
    present = len(glob.glob("/dev/nvidia[0-9]*"))
    if visible is None:
        return present
    listed = sum(
        name.strip().isdigit() or name.strip().startswith(("GPU-", "MIG-")) for name in visible.split(",")
    )
    return min(listed, present or listed)


class LaunchBlocking:
    """The setting of CUDA_LAUNCH_BLOCKING, which follows CUDA_VISIBLE_DEVICES unless the user has chosen."""

    def __init__(self) -> None:
        self.is_on = os.environ.get(_BLOCKING) == "1"  # for this process's own driver
        self._is_automatic = False
        real_putenv = os.putenv
        real_unsetenv = os.unsetenv

        @functools.wraps(real_putenv)
        def putenv(name: Any, value: Any) -> None:
            real_putenv(name, value)
            if os.fsdecode(name) == _VISIBLE:
                self._follow(os.fsdecode(value))

        @functools.wraps(real_unsetenv)
        def unsetenv(name: Any) -> None:
            real_unsetenv(name)
            if os.fsdecode(name) == _VISIBLE:
                self._follow(None)

        for function in (putenv, unsetenv):  # which `os.environ` calls
            function.__module__ = "os"
            setattr(os, function.__name__, function)

    def choose(self, blocking: bool | None) -> None:
        """Take the option that this child was started with."""
        if blocking is None and not self._is_automatic:
            self._is_automatic = True
            self._follow(os.environ.get(_VISIBLE))

    def _follow(self, visible: str | None) -> None:
        if self._is_automatic:
            blocks = _count_gpus(visible) <= 1
            os.environ[_BLOCKING] = str(int(blocks))
            self.is_on = self.is_on if devices_in_use() else blocks  # the driver reads it only as it starts
