"""The component for the bytes that a storage or an array owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from colabguard.transfer.buffers.regions import Region, set_aside
from colabguard.transfer.pickling.components import Originals, StateComponent
from colabguard.transfer.pickling.reader import current_reader
from colabguard.transfer.pickling.type_adapter import TypeAdapter
from colabguard.transfer.pickling.writer import Writer


class MemoryComponent(StateComponent):
    """The bytes that an object owns. Its content is (size, [(offset, bytes as a Region)])."""

    by_value = True
    order = 0

    def region(self, obj: Any) -> Region:
        raise NotImplementedError

    def resize(self, obj: Any, size: int) -> None:
        raise NotImplementedError

    def views(self, objects: Sequence[Any], baseline: Originals) -> list[Any]:
        return [baseline.changed_ranges(obj, self) for obj in objects]

    def content(self, obj: Any) -> Any:
        region = self.region(obj)
        return region.size, [(0, region.part(0, region.size))]

    def difference(self, obj: Any, baseline: Originals) -> Any:
        region = self.region(obj)
        return region.size, [(at, region.part(at, size)) for at, size in baseline.changed_ranges(obj, self)]

    def backup(self, obj: Any) -> Any:
        copy = set_aside(self.region(obj))
        return copy.size, [(0, copy)]

    def apply(self, obj: Any, content: Any) -> None:
        size, pieces = content
        if size != self.region(obj).size:
            self.resize(obj, size)
        region = self.region(obj)
        for offset, piece in pieces:
            region.part(offset, piece.size).copy_from(piece)


def locate(writer: Writer, region: Region) -> Any:
    """Return what a rebuilding function needs to find the region: see `find`."""
    # A fingerprint is a trial, and must come out the same before the baseline is complete as after.
    baseline = writer.baseline if writer.direction != "trial" else None
    if region.foreign and region.size and baseline and (home := baseline.enclosing(region)):
        return (*home, region.size)
    return writer.outbox.add(region)


def find(where: Any) -> Region | None:
    """Return the memory to lay a new storage or array over, or None if it should allocate, then `settle`."""
    if isinstance(where, int):
        return current_reader().inbox.in_place(where)
    owner, component, offset, size = where
    region: Region = component.region(owner).part(offset, size)
    return region


def settle(where: Any, owner: Any, to_fill: Region | None = None) -> None:
    if isinstance(where, int):
        inbox = current_reader().inbox
        inbox.owners[id(owner)] = where
        if to_fill is not None:
            inbox.fill(where, to_fill)


def load_region(number: int) -> Region:
    return current_reader().inbox.original(number)


REGION = TypeAdapter(lambda writer, region: (load_region, (writer.outbox.add(region),)))
