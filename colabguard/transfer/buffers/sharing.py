"""Memory that a library shares between processes. Its copy must be shared in the same way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from colabguard.plugins import ExtensionPoint
from colabguard.transfer.buffers.regions import Region, allocate, allocate_shared


@dataclass(frozen=True)
class SharedMemory:
    """One library's way to share memory, which it provides as `SHARING`."""

    name: str  # snapshots store it
    path_prefix: str  # of the files that it maps
    allocate: Callable[[int], Region | None]  # None if there is no room


FORKED = "fork"  # the name for all other shared memory, which forks of a process see
_ways = ExtensionPoint[SharedMemory]("sharing", without_it="The shared memory of {} crosses as a plain copy")


def sharing_of(path: str) -> str:
    """The name of the way in which a mapped file is shared."""
    return next((way.name for way in _ways() if path.startswith(way.path_prefix)), FORKED)


def allocate_as(sharing: str, size: int) -> Region:
    """Shared memory arrives as a copy too, so that a crash leaves the original as it was."""
    if not sharing:
        return allocate(size)
    own = (way.allocate(size) for way in _ways() if way.name == sharing)
    return next(filter(None, own), None) or allocate_shared(size)
