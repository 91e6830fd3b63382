"""In the notebook: write the variables that a cell needs, or refuse and say which cannot cross."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colabguard.model.errors import CannotCross, describe
from colabguard.model.units import size_text
from colabguard.transfer import ambient, paths, places
from colabguard.transfer.absent import kind_of
from colabguard.transfer.adapters import device, wandb
from colabguard.transfer.buffers import LARGE, Meter
from colabguard.transfer.class_code import ClassCode, fingerprint
from colabguard.transfer.code import is_local
from colabguard.transfer.facets import own_dict
from colabguard.transfer.names import Needs
from colabguard.transfer.site import Site, bulk_work
from colabguard.transfer.store import Store
from colabguard.transfer.writer import DUMP_ERRORS, Writer, crosses, trial

OBJECTS = "objects"
_RESIZERS = {"resize", "resize_", "resize_as_"}


@dataclass
class Order:
    """What to send."""

    needs: Needs
    imports: list[str] = field(default_factory=list)  # of the cell
    assignments: Iterable[tuple[str, ...]] = ()  # `a.b = ...` anywhere in the notebook
    extra: Any = None
    free_memory: int | None = None
    first_device_use: bool = False
    source: str = ""  # of the cell


@dataclass
class Header:
    """What the child must know before it reads the objects."""

    ambient: ambient.Values
    submodules: list[str]
    lazy: bool  # may large buffers stay mapped? Such memory cannot be resized.
    class_code: ClassCode
    local_modules: list[str]  # the user's own, if their data was sent


class Sent:
    """The notebook's side of a transfer. It keeps every object alive under its number."""

    def __init__(self, writer: Writer, header: Header, names: set[str], notes: list[str]) -> None:
        self._writer, self._objects = writer, list[Any]()
        self.header, self.names, self.notes = header, names, notes
        self.stored, self.files = writer.outbox.stored, writer.files

    def index(self) -> None:
        """Make `object` quick. It takes longer than the pickling did, so call it while the child loads."""
        if not self._objects:
            with bulk_work():
                self._objects = self._writer.numbered()
            self._writer.clear_memo()

    def object(self, number: int) -> Any:
        self.index()
        return self._objects[number] if number >= 0 else own_dict(self._objects[~number])


def send(site: Site, order: Order, folder: Path, store: Store, meter: Meter) -> Sent:
    needs, namespace, notes = order.needs, site.namespace, list[str]()
    values = ambient.hand_over(notes)
    with bulk_work(), (folder / OBJECTS).open("wb") as file:
        writer = Writer(file, site, "in", attach=lambda name: not site.is_own(name))
        writer.uses.append(needs.uses)
        names: set[str] = set()
        sent: set[places.Place] = set()
        wanted: list[places.Place] = [*sorted(needs.required), *sorted(needs.optional)]
        extra: Any = {"extra": order.extra}
        # Each round may turn up functions and modules that need more.
        while wanted or extra:
            batch = _gather(site, [place for place in wanted if place not in sent], notes)
            sent.update(wanted)
            names.update(place for place in batch if isinstance(place, str))
            _dump(writer, (batch, extra), batch)
            wanted, extra = [place for place in _more(site, order, writer) if place not in sent], None
        writer.dump(None)
        size = file.tell()
        _refuse_if_blocked(site, writer, needs, {n: namespace[n] for n in sorted(needs.required & names)})
        words = set().union(*(uses.words for uses in writer.uses))
        if "wandb" in order.source.lower() or any(module.__name__ == "wandb" for module in writer.modules):
            wandb.start_service()
            values |= ambient.capture(ambient.EARLY)  # its address is in the environment
        header = Header(
            values, _submodules(writer.modules, words), not words & _RESIZERS, fingerprint(writer.classes),
            [module.__name__ for module in _local_modules(order, writer)],
        )  # fmt: skip
        _check_room(writer, order, size, header.lazy)
        writer.outbox.write(folder, store, meter)
    return Sent(writer, header, names | writer.attached, [*notes, *dict.fromkeys(writer.notes)])


def _gather(site: Site, wanted: list[places.Place], notes: list[str]) -> dict[places.Place, Any]:
    batch: dict[places.Place, Any] = {}
    for place in wanted:
        if (value := places.read(site, place)) is places.NOTHING:
            continue
        if isinstance(place, str):
            if not site.is_own(place):
                batch[place] = value
        elif crosses(site, value):
            batch[place] = value
        elif not places.module_of(place):  # a module makes its own again
            notes.append(f"`{places.name_of(place)}` cannot cross, so the guarded cell does not see it.")
    return batch


def _more(site: Site, order: Order, writer: Writer) -> Iterable[places.Place]:
    if any(uses.everything for uses in writer.uses):
        yield from site.variables()
    if kinds := tuple({kind for uses in writer.uses for kind in uses.unpickles}):
        yield from (name for name, value in site.variables().items() if issubclass(type(value), kinds))
    yield from sorted(set().union(*(uses.mentioned for uses in writer.uses)))
    yield from places.handlers()
    yield from places.assigned(site, order.assignments)
    yield from places.grafted(site, writer.classes)
    if any("get_ipython" in uses.read for uses in writer.uses):
        yield from places.magics(site)
    yield from places.module_data(_local_modules(order, writer))


def _local_modules(order: Order, writer: Writer) -> list[types.ModuleType]:
    """All of the user's own if the cell uses one, as they import each other."""
    uses_one = any(map(is_local, [*writer.modules, *map(sys.modules.get, order.imports)]))
    return places.local_modules() if uses_one else []


def _dump(writer: Writer, value: object, batch: dict[places.Place, Any]) -> None:
    try:
        writer.dump(value)
    except DUMP_ERRORS as error:
        faulty = next((place for place, held in batch.items() if trial(writer.site, held) is None), None)
        subject = f"`{places.name_of(faulty)}`" if faulty else "A variable"
        why = "it is nested too deeply" if isinstance(error, RecursionError) else describe(error)
        raise CannotCross(
            f"{subject} cannot cross into a guarded cell: {why}. "
            "Make it inside the cell, or run the cell without %%guarded."
        ) from None


def _refuse_if_blocked(site: Site, writer: Writer, needs: Needs, roots: dict[str, Any]) -> None:
    roots = {name: value for name, value in roots.items() if name not in ("Out", "_oh")}
    blocked = writer.blocked.keys() - writer.excused
    found = paths.find(site, roots, blocked, needs.uses.written) if blocked else {}
    if found:
        listed = [f"`{path}` is {kind_of(writer.blocked[key][0])}" for key, path in found.items()]
        more = f" (and {len(listed) - 5} more)" if len(listed) > 5 else ""
        raise CannotCross(
            f"{'; '.join(listed[:5])}{more}, which cannot cross into a guarded cell. Make it inside the "
            "cell, remove it from the object first, or run the cell without %%guarded."
        )


def _submodules(modules: list[types.ModuleType], words: set[str]) -> list[str]:
    """`import a.b` binds only `a`, so the child must be told of the `b` that the code uses."""
    found, pending = [], [module.__name__ for module in modules]
    while pending:
        parent = pending.pop()
        children = [name for word in words if (name := f"{parent}.{word}") in sys.modules]
        found += children
        pending += children
    return found


def _check_room(writer: Writer, order: Order, pickled: int, lazy: bool) -> None:
    regions = writer.outbox.regions
    device.check_room(regions, first_use=order.first_device_use)
    copied = sum(
        region.size for region in regions if not region.device and not (lazy and region.size >= LARGE)
    )
    if order.free_memory is not None and copied + pickled > order.free_memory:
        raise CannotCross(
            f"The child's copy of the variables needs at least {size_text(copied + pickled)} of RAM, and "
            f"{size_text(order.free_memory)} is free. Load the data inside the guarded cell, or hold it in "
            "a few large arrays or tensors, which are not copied."
        )
