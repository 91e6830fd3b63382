"""Snapshots: what a run has changed so far, as patches that can be applied even after a restart.

An object that the notebook sent is written as an anchor: its path from a variable. The path finds
it again, or its successor once the set-up cells have run again. Data that the run only reads costs
one anchor.
"""

from __future__ import annotations

import functools
import marshal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from colabguard.log import log
from colabguard.model.errors import GuardError, NotApplied
from colabguard.rundir.snapshots import read_info
from colabguard.transfer import process_settings
from colabguard.transfer.adapters.memory import MemoryComponent
from colabguard.transfer.adapters.registry import AdapterCache
from colabguard.transfer.buffers.devices import demands, devices_in_use
from colabguard.transfer.buffers.mailboxes import Inbox, Meter
from colabguard.transfer.buffers.store import Store, digest
from colabguard.transfer.changes import Changes
from colabguard.transfer.graph import locations, paths
from colabguard.transfer.graph.baseline import Baseline
from colabguard.transfer.graph.live_parts import LiveParts
from colabguard.transfer.namespace import Namespace, bulk_work
from colabguard.transfer.offload import Offload, device_regions
from colabguard.transfer.pickling.components import Link, Patch
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.pickling.reader import Reader
from colabguard.transfer.pickling.type_adapter import TypeAdapter
from colabguard.transfer.pickling.writer import Writer
from colabguard.transfer.receive import CODE, Received
from colabguard.transfer.send import OBJECTS
from colabguard.transfer.transaction import Transaction

ANCHORS = "anchors"
PYTHON = "{}.{}".format(*sys.version_info)
_SPARE_BYTES, _SPARE_OBJECTS = 4096, 64


class Anchor(NamedTuple):
    """The last step of the path from a variable to an object that existed before the cell."""

    parent: int  # an earlier anchor, or -1 for a variable or for data in the user's module
    link: Link
    kind: str  # the name of its type
    size: int  # of its memory, or -1


class Written(NamedTuple):
    """The fields of a `SnapshotInfo` that only the writer knows."""

    python: str
    names: list[str]
    stored: list[str]
    memory: list[int]
    overwritten: dict[str, list[int]]


def _size(obj: object, adapters: Mapping[type, TypeAdapter]) -> int:
    for component in adapters[type(obj)].components:
        if isinstance(component, MemoryComponent):
            return component.region(obj).size
    return -1


class _Graph:
    """The objects as they were sent: one path to each, and all that hold it."""

    def __init__(self, roots: dict[Any, Any], baseline: Baseline) -> None:
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, tuple[int | None, Link]] = {}
        self.holders: dict[int, list[int]] = {}
        self.held: dict[int, list[int]] = {}
        known, fixtures = baseline.numbers, set(map(id, baseline.namespace.fixtures()))
        queue, later = deque[int](), deque[int]()

        def reach(holder: int | None, link: Link | None, obj: Any) -> None:
            key = id(obj)
            if paths.is_leaf(obj) or key in fixtures or (key not in known and type(obj) is not tuple):
                return
            if holder is not None:
                self.holders.setdefault(key, []).append(holder)
                self.held.setdefault(holder, []).append(key)
            if link and key not in self.paths and (holder is None or holder in self.paths):
                self.paths[key] = holder, link
            if key not in self.objects:
                self.objects[key] = obj
                # Those with a path go first, so that what they hold gets one too.
                (queue if key in self.paths else later).append(key)

        for name, value in roots.items():
            if isinstance(name, str):
                reach(None, ("global", name), value)
            elif address := locations.address_of(name):
                reach(None, ("module data", address), value)
        while queue or later:
            key = (queue or later).popleft()
            for link, obj in paths.edges(self.objects[key], baseline.adapters, baseline.before):
                reach(key, link, obj)

    def add_dicts(self, owners: dict[int, Any]) -> None:
        """Give a path to each `vars(obj)` that the cell has taken. `owners` is by the id of the dict."""
        for key, owner in owners.items():
            if id(owner) in self.paths:
                self.objects[key], self.paths[key] = vars(owner), (id(owner), ("attr", "__dict__"))

    def closure(self, keys: Iterable[int], through: Callable[[int], bool] = lambda key: True) -> set[int]:
        """These, and their holders, and so on upward while `through` allows."""
        found, pending = set(keys), list(keys)
        while pending:
            if through(key := pending.pop()):
                pending += (new := set(self.holders.get(key, ())) - found)
                found |= new
        return found


class _SnapshotWriter(Writer):
    graph: _Graph
    anchors: dict[int, tuple[int, Anchor]]

    def persistent_id(self, obj: object) -> int | None:
        return self._anchor(id(obj)) if id(obj) in self.graph.paths and type(obj) is not tuple else None

    def _anchor(self, key: int) -> int:
        if key not in self.anchors:
            obj, (holder, link) = self.graph.objects[key], self.graph.paths[key]
            parent = -1 if holder is None else self._anchor(holder)
            anchor = Anchor(parent, link, type(obj).__name__, _size(obj, self.adapters))
            self.anchors[key] = len(self.anchors), anchor
        return self.anchors[key][0]


class Snapshotter:
    """Writes the snapshots of one cell, in the child."""

    def __init__(self, received: Received) -> None:
        self._received, self._baseline = received, received.baseline

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(self._received.arrived, self._baseline)

    def write(self, folder: Path, store: Store, extra: Any, more: dict[str, Any], meter: Meter) -> Written:
        """`more` are variables to make on restoring, beside the cell's own."""
        baseline, generators = self._baseline, process_settings.capture(process_settings.GENERATORS)
        with bulk_work(), (folder / OBJECTS).open("wb") as file:
            changes = baseline.changes()
            graph, (bound, deleted) = self._graph, self._received.bindings()
            bound |= more
            rebound = self._received.rebound_module_data()
            graph.add_dicts(baseline.lent_dicts())
            changed = {(id(obj), type(component)) for obj, component in changes}
            keys = {key for key, _ in changed if key in graph.objects}
            # An object without a path is written whole, so its holders must be set to the copy.
            forced = graph.closure(keys - graph.paths.keys(), lambda key: key not in graph.paths) - keys
            holders = graph.closure(keys) & graph.paths.keys()
            targets = [graph.objects[key] for key in holders | self._spares(holders)]
            blanks = [(obj, blank(obj)) for obj in targets if (blank := baseline.adapters[type(obj)].blank)]
            patches = [
                (
                    Patch(obj, component, component.content(obj)),
                    id(obj) in forced or (id(obj), type(component)) in changed,
                )
                for obj in targets
                for component in baseline.adapters[type(obj)].components
            ]
            writer = _SnapshotWriter(
                file,
                baseline.namespace,
                "snapshot",
                baseline.adapters,
                baseline=baseline,
                attach=self._received.attachable(bound),
            )
            writer.graph, writer.anchors = graph, {}
            writer.dump([(writer.persistent_id(obj), recipe) for obj, recipe in blanks])
            writer.dump((bound | rebound, deleted, patches, extra, generators))
            writer.outbox.write(folder, store, meter)
            anchors = [tuple(anchor) for _, anchor in writer.anchors.values()]
            (folder / ANCHORS).write_bytes(marshal.dumps(anchors, 4))
        roots = [
            locations.name_of(location)
            for location, value in self._received.arrived.items()
            if id(value) in holders and (isinstance(location, str) or locations.address_of(location))
        ]
        data = [name for name, value in bound.items() if not issubclass(type(value), CODE)]
        data += map(locations.name_of, rebound)
        memory = [
            baseline.numbers[id(obj)] for obj, component in changes if isinstance(component, MemoryComponent)
        ]
        overwritten: dict[str, list[int]] = {}
        for patch, is_changed in patches if devices_in_use() else ():  # only there does the room matter
            if is_changed and id(patch.target) in baseline.numbers:
                overwritten.setdefault(type(patch.component).__name__, []).append(
                    baseline.numbers[id(patch.target)]
                )
        python = PYTHON if writer.code_files else ""
        return Written(
            python, list(dict.fromkeys(roots + data)), sorted(writer.outbox.stored), memory, overwritten
        )

    def _spares(self, holders: set[int]) -> set[int]:
        """Small, unchanged things beside the changed ones, such as the early entries of a history.

        After a restart they may not exist, and then they are made from the snapshot.
        """
        graph, adapters, spares = self._graph, self._baseline.adapters, set[int]()
        for start in {key for holder in holders for key in graph.held.get(holder, ())} - holders:
            members = [start]
            for key in members:
                obj = graph.objects[key]
                bulky = _size(obj, adapters) > _SPARE_BYTES or (
                    type(obj) in (list, dict) and len(obj) > 10_000
                )
                if bulky or len(members) > _SPARE_OBJECTS:
                    break
                if not isinstance(obj, type) and not callable(obj):
                    members += graph.held.get(key, ())
            else:
                spares.update(key for key in members if adapters[type(graph.objects[key])].blank)
        return spares & graph.paths.keys()


def read_anchors(folder: Path) -> list[Anchor]:
    return list(map(Anchor._make, marshal.loads((folder / ANCHORS).read_bytes())))


def variables_needed(folder: Path) -> set[str]:
    """Those that a snapshot's anchors start from."""
    names = set()
    for how, key in (anchor.link for anchor in read_anchors(folder)):
        names |= {key} if how == "global" else set(key[0]) if how in ("bytes", "unsaved") else set()
    return names


def _spell(anchors: list[Anchor], index: int) -> str:
    links = []
    while index >= 0:
        links.append(anchors[index].link)
        index = anchors[index].parent
    return paths.spell("", reversed(links))


def _resolve(namespace: Namespace, anchors: list[Anchor]) -> list[Any]:
    """Each anchor's object, or None."""
    found: list[Any] = []
    adapters, live_parts = AdapterCache(), functools.cache(functools.partial(LiveParts, namespace))
    for index, (parent, link, kind, size) in enumerate(anchors):
        obj = None
        if link[0] == "bytes":
            obj = live_parts(link[1][0]).take_buffer(*link[1][1:3])
        elif link[0] == "unsaved":
            found.append(live_parts(link[1][0]).at(link[1][1]))
            continue
        elif link[0] == "module data":
            obj = locations.at_address(link[1])
        elif parent < 0:
            if link[1] not in namespace.globals:
                raise GuardError(f"The snapshot belongs to `{link[1]}`. Run the cell that defines it first.")
            obj = namespace.globals[link[1]]
        elif found[parent] is not None:
            try:
                obj = paths.follow(found[parent], link)
            except Exception:  # it is not there yet, as after a restart
                log.debug("an anchor leads nowhere", exc_info=True)
                obj = None
            if obj is not None and size >= 0 and _size(obj, adapters) not in (size, 0, -1):
                raise GuardError(f"`{_spell(anchors, index)}` has another size than it had in the snapshot.")
        if obj is not None and not _fits(obj, kind):
            if link[0] == "global":
                raise GuardError(f"`{link[1]}` is a {type(obj).__name__}, but was a {kind} in the snapshot.")
            obj = None
        found.append(obj)
    return found


def _fits(obj: object, kind: str) -> bool:
    name = type(obj).__name__
    return kind in name or name in kind or any(base.__name__ == kind for base in type(obj).__mro__)


def _make_room(
    namespace: Namespace, folder: Path, inbox: Inbox, anchored: list[Any], offload: Offload
) -> None:
    """On a device that may not hold both, empty what the snapshot is likely to replace."""
    regions = device_regions(namespace, read_info(folder).names)
    if any(sum(span.size for span in inbox.spans) > room.free for _, _, room in demands(regions)):
        needed = set(map(id, anchored))
        offload.empty(region for region in regions if id(region.owner) not in needed)


def read_snapshot(namespace: Namespace, folder: Path, offload: Offload, *, partial: bool = False) -> Changes:
    """Decode a snapshot against the namespace's objects. Nothing is changed yet, but the caller must refill.

    With `partial`, a part that the snapshot needs and that does not exist here gets a placeholder.
    """
    objects = _resolve(namespace, anchors := read_anchors(folder))
    missing = [index for index, obj in enumerate(objects) if obj is None]

    def at(index: int) -> Any:
        if objects[index] is None:
            name = _spell(anchors, index)
            if not partial:
                raise NotApplied(f"The snapshot needs `{name}`. Run the cell that makes it first.")
            objects[index] = Placeholder(f"`{name}`")
            reader.failures.append(f"`{name}` does not exist here, and was not restored.")
        return objects[index]

    inbox = Inbox(folder, lazy=False)
    if any(digest(region) != name for name, region in inbox.stored().items()):
        raise ValueError("a buffer does not match its checksum")
    _make_room(namespace, folder, inbox, objects, offload)
    with bulk_work(), (folder / OBJECTS).open("rb") as file:
        reader = Reader(file, namespace, inbox, at)
        try:
            for index, (function, args) in reader.read():
                if objects[index] is None:
                    objects[index] = function(*args)
            bound, deleted, patches, extra, generators = reader.read()
        finally:
            reader.unbind()
            reader.forget()
    # What the run left alone stays as the user has it now, unless a part of it had to be made anew.
    rebuilt = {
        id(objects[index]) for start in missing for index in (start, anchors[start].parent) if index >= 0
    }
    made = {id(objects[index]) for index in missing}
    needed = [
        patch
        for patch, changed in patches
        if type(patch.target) is not Placeholder
        and (changed or id(patch.target) in rebuilt or not made.isdisjoint(map(id, patch.held())))
    ]
    lost = [name for name, value in bound.items() if type(value) is Placeholder]
    bound = {name: value for name, value in bound.items() if name not in lost}
    lost = list(map(locations.name_of, lost))
    if replaced := extra.get("rebinds"):
        LiveParts(namespace, replaced).keep_finalizers()
    notes = [*reader.failures, *(f"A snapshot cannot hold `{path}`." for path in extra.get("unsaved", ()))]
    return Changes(bound, deleted, needed, {**extra, "lost": lost}, generators, notes)


def restore_snapshot(namespace: Namespace, folder: Path, undo: Changes | None, *, partial: bool) -> Changes:
    """Apply `undo`, then the snapshot. If this raises, nothing has changed."""
    offload = Offload(namespace)
    try:
        with Transaction(namespace, partial=partial) as transaction:
            if undo:
                transaction.apply(undo)
            changes = read_snapshot(namespace, folder, offload, partial=partial)
            transaction.apply(changes)
        del transaction  # it holds what has been replaced
    finally:
        notes = offload.refill()
    changes.notes += notes + [f"A snapshot cannot hold `{name}`." for name in changes.extra["lost"]]
    return changes
