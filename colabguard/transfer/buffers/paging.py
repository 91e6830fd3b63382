"""Notebook process: while a cell runs, large host buffers can be backed by the files that it was sent.

Their addresses and bytes stay the same, but Linux may drop the pages, so a model that the child trains
is in RAM once. Some allocators take freed pages to be anonymous, so this never outlasts the cell.
"""

from __future__ import annotations

import mmap
import sys
from pathlib import Path

from colabguard.log import BestEffort
from colabguard.transfer.buffers.regions import FileMaps, MappedFile, Region, make_anonymous, map_over


class FileBacking:
    """Host buffers that have a copy in a store that is laid out `by_pages`. It keeps them alive."""

    def __init__(self, files: list[tuple[Region, Path]]) -> None:
        own = [(region, path) for region, path in files if not (region.device or region.foreign)]
        self._waiting = own if sys.platform == "linux" else []
        self._backed: list[Region] = []

    @property
    def size(self) -> int:
        """Of those that `begin` would free."""
        return sum(region.size for region, _ in self._waiting)

    def begin(self) -> None:
        waiting, self._waiting, maps = self._waiting, [], FileMaps()
        for region, path in waiting:
            lead = -region.address % mmap.PAGESIZE
            pages = region.part(lead, (region.size - lead) // mmap.PAGESIZE * mmap.PAGESIZE)
            offset = mmap.PAGESIZE if lead else 0
            with BestEffort("backing a buffer by its file"):
                copy = MappedFile(str(path), offset, pages.size, writable=False, shared=True).region()
                # Pinned and managed memory show as mapped devices, and must stay where they are.
                if not maps.touches(pages) and pages.equals(copy):
                    self._backed.append(pages)
                    map_over(pages, str(path), offset)

    def end(self) -> None:
        self._waiting = []
        while self._backed:
            make_anonymous(self._backed[-1])
            self._backed.pop()
