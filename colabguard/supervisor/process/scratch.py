"""Notebook process: the private, local folder for sockets, rings and variables in transit."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import tempfile
from pathlib import Path

import psutil

from colabguard.rundir.folders import SCRATCH_PREFIX, clear_scratch

_LONGEST_BASE = 60  # a socket's path has room for 107 bytes


def _base() -> Path:
    base = tempfile.gettempdir()
    if len(os.fsencode(base)) > _LONGEST_BASE:
        base = "/tmp"
    # On a tmpfs, a large variable's file would take as much RAM again.
    in_ram = any(
        mount.mountpoint == base and mount.fstype == "tmpfs" for mount in psutil.disk_partitions(True)
    )
    return Path("/var/tmp" if base == "/tmp" and in_ram and os.access("/var/tmp", os.W_OK) else base)


def _sweep(base: Path) -> None:
    """Clear the folders of notebooks that died together with their keepers."""
    for lock in base.glob(f"{SCRATCH_PREFIX}*/lock"):
        with contextlib.suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid() and not lock.parent.is_symlink():
                with lock.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    clear_scratch(str(lock.parent))


class Scratch:
    """A temporary folder that is locked while its notebook lives, and cleared by the next one if not."""

    def __init__(self) -> None:
        _sweep(base := _base())
        self.path = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=base))
        self._serials = itertools.count(1)
        self._lock = (self.path / "locking").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / "locking").rename(self.path / "lock")

    def folder(self, purpose: str) -> Path:
        self.path.mkdir(exist_ok=True, mode=0o700)  # someone may have emptied /tmp
        path = self.path / f"{purpose}-{next(self._serials)}"
        path.mkdir(mode=0o700)
        return path

    def close(self) -> None:
        clear_scratch(str(self.path))
        self._lock.close()
