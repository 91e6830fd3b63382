"""A folder of large buffers, each named by its hash, so that unchanged data is written once."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from colabguard.transfer.buffers.regions import CHUNK, Region


def _hash_chunk(region: Region) -> bytes:
    host = region.on_host()
    return xxhash.xxh3_128_digest(host.view())


def digest(region: Region) -> str:
    chunks = [chunk for _, chunk in region.chunks()]
    if region.size <= 2 * CHUNK or region.device:
        hashes = list(map(_hash_chunk, chunks))
    else:
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            hashes = list(pool.map(_hash_chunk, chunks))
    return xxhash.xxh3_128_hexdigest(b"".join(hashes))


class Digests:
    """`digest`, remembered. It is for one pass over the variables, during which none changes or goes."""

    def __init__(self) -> None:
        self._known: dict[tuple[str | None, int, int], tuple[str, object]] = {}

    def __call__(self, region: Region) -> str:
        key = region.device, region.address, region.size
        if key not in self._known:  # with its owner, which may be a temporary whose address is used again
            self._known[key] = digest(region), region.owner
        return self._known[key][0]


class Store:
    """Large buffers as files, each under the hash of its bytes."""

    def __init__(self, folder: Path, hash_of: Callable[[Region], str] = digest) -> None:
        self.folder, self._hash_of = folder, hash_of
        self._latest: dict[tuple[str | None, int], tuple[str, weakref.ref[object]]] = {}

    def name(self, region: Region) -> str:
        name = self._hash_of(region)
        self._latest[region.device, region.address] = name, weakref.ref(region.owner)
        return name

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def put(self, name: str, region: Region, advance: Callable[[int], None]) -> None:
        self.folder.mkdir(exist_ok=True, mode=0o700)
        partial = self.folder / f"{name}.partial"
        try:
            with partial.open("wb") as file:
                for _, chunk in region.chunks():
                    host = chunk.on_host()
                    file.write(host.view())
                    advance(chunk.size)
            partial.rename(self.folder / name)
        except BaseException:
            with contextlib.suppress(OSError):
                os.truncate(partial, 0)  # Drive's trash keeps what is deleted
                partial.unlink()
            raise

    def current(self) -> set[str]:
        """The files that may be asked for again: their memory is alive and was last seen like this."""
        self._latest = {key: entry for key, entry in self._latest.items() if entry[1]() is not None}
        return {name for name, _ in self._latest.values()}

    def prune(self, keep: Collection[str]) -> None:
        for path in self.folder.glob("*"):
            if path.name not in keep:
                path.unlink(missing_ok=True)
