"""In the child: write the snapshots of a cell that has copies of the notebook's variables."""

from __future__ import annotations

import functools
import marshal
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from colabguard.compat.bytecode import PYTHON
from colabguard.transfer import process_settings
from colabguard.transfer.adapters.code import recipe_of_stateless
from colabguard.transfer.adapters.memory import MemoryComponent
from colabguard.transfer.buffers.devices import devices_in_use
from colabguard.transfer.buffers.mailboxes import Meter
from colabguard.transfer.buffers.store import Store
from colabguard.transfer.graph import locations, paths
from colabguard.transfer.graph.baseline import Baseline
from colabguard.transfer.namespace import bulk_work
from colabguard.transfer.pickling.components import Link, Patch
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.pickling.writer import Writer
from colabguard.transfer.receive import CODE, Received
from colabguard.transfer.send import OBJECTS
from colabguard.transfer.snapshots.anchors import ANCHORS, Anchor, memory_size
from colabguard.transfer.snapshots.reading import SnapshotChanges

_SPARE_BYTES, _SPARE_OBJECTS = 4096, 64


class Written(NamedTuple):
    """The fields of a `SnapshotInfo` that only the writer knows."""

    python: str
    names: list[str]
    stored: list[str]
    memory: list[int]
    overwritten: dict[str, list[int]]


class _Graph:
    """The objects as they were sent: one path to each, and all that hold it."""

    def __init__(self, roots: dict[Any, Any], baseline: Baseline, resumed: SnapshotChanges) -> None:
        """What the `resumed` snapshot has bound or patched is no way to an object, and its anchors are.

        The run that took it may have sent its work back, and after a restart that is gone.
        """
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, tuple[int | None, Link]] = {}
        self.holders: dict[int, list[int]] = {}
        self.held: dict[int, list[int]] = {}
        known, fixtures = baseline.numbers, set(map(id, baseline.namespace.fixtures()))
        anchored = {id(obj) for obj in resumed.anchored if type(obj) is not Placeholder}
        patched = {id(patch.target) for patch in resumed.patches}
        queue, later = deque[int](), deque[int]()

        def reach(holder: int | None, link: Link | None, obj: Any) -> None:
            key = id(obj)
            is_old = key in known or key in anchored or type(obj) is tuple
            if paths.is_leaf(obj) or key in fixtures or not is_old:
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

        for (parent, link, _, _), obj in zip(resumed.anchors, resumed.anchored, strict=True):
            holder = id(resumed.anchored[parent]) if parent >= 0 else None
            if link[0] not in ("bytes", "unsaved") and (holder is None or holder in self.paths):
                reach(holder, link, obj)
        for name, value in roots.items():
            if name in resumed.bound:
                continue
            if isinstance(name, str):
                reach(None, ("global", name), value)
            elif address := locations.address_of(name):
                reach(None, ("module data", address), value)
        while queue or later:
            key = (queue or later).popleft()
            for edge in (
                () if key in patched else paths.edges(self.objects[key], baseline.adapters, baseline.before)
            ):
                reach(key, *edge)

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

    def persistent_id(self, obj: object) -> object:
        if type(obj) is float:
            return self.name_of_nan(obj)
        if id(obj) in self.graph.paths and type(obj) is not tuple:
            return self._anchor(id(obj))
        vault = self.namespace.secrets.vault
        return vault.masked(obj) if vault.values else None

    def _anchor(self, key: int) -> int:
        if key not in self.anchors:
            obj, (holder, link) = self.graph.objects[key], self.graph.paths[key]
            parent = -1 if holder is None else self._anchor(holder)
            anchor = Anchor(parent, link, type(obj).__name__, memory_size(obj, self.adapters))
            self.anchors[key] = len(self.anchors), anchor
        return self.anchors[key][0]


class Snapshotter:
    """Writes the snapshots of one cell, in the child."""

    def __init__(self, received: Received) -> None:
        self._received, self._baseline = received, received.baseline
        self._resumed = SnapshotChanges()

    def continue_from(self, snapshot: SnapshotChanges) -> None:
        """Have each later snapshot hold all that this one held. None of its content is kept alive."""
        patches = [patch._replace(content=None) for patch in snapshot.patches]
        self._resumed = SnapshotChanges(
            dict.fromkeys(snapshot.bound),
            snapshot.deleted,
            patches,
            anchors=snapshot.anchors,
            anchored=snapshot.anchored,
        )

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(self._received.arrived, self._baseline, self._resumed)

    def write(self, folder: Path, store: Store, extra: Any, more: dict[str, Any], meter: Meter) -> Written:
        """`more` are variables to make on restoring, beside the cell's own."""
        baseline, generators = self._baseline, process_settings.capture(process_settings.GENERATORS)
        with bulk_work(), (folder / OBJECTS).open("wb") as file:
            changes = baseline.changes()
            graph, (bound, deleted) = self._graph, self._received.bindings()
            now = {
                place: locations.read(baseline.namespace, place)
                for place in (*self._resumed.bound, *self._resumed.deleted)
            }
            deleted += [
                name for name, value in now.items() if value is locations.NOTHING and isinstance(name, str)
            ]
            now = {place: value for place, value in now.items() if value is not locations.NOTHING}
            bound |= {name: value for name, value in now.items() if isinstance(name, str)} | more
            rebound = {place: value for place, value in now.items() if not isinstance(place, str)}
            rebound |= self._received.rebound_module_data()
            graph.add_dicts(baseline.lent_dicts())
            changed = {(id(obj), type(component)) for obj, component in changes}
            changed |= {(id(patch.target), type(patch.component)) for patch in self._resumed.patches}
            keys = {key for key, _ in changed if key in graph.objects}
            # An object without a path is written whole, so its holders must be set to the copy.
            forced = graph.closure(keys - graph.paths.keys(), lambda key: key not in graph.paths) - keys
            holders = graph.closure(keys) & graph.paths.keys()
            targets = [graph.objects[key] for key in holders | self._spares(holders)]
            blanks = [(obj, blank(obj)) for obj in targets if (blank := baseline.adapters[type(obj)].blank)]
            blanks += self._stateless_functions(holders)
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
            file.write(writer.trailer())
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

    def _stateless_functions(self, holders: set[int]) -> list[tuple[Any, tuple[Any, ...]]]:
        """Return those that the changed objects hold, each with a recipe in case its path leads nowhere.

        A hook lies under a serial number, which is another one when the set-up cell has run again.
        """
        graph = self._graph
        held = {key for holder in holders for key in graph.held.get(holder, ())} & graph.paths.keys()
        recipes = [(graph.objects[key], recipe_of_stateless(graph.objects[key])) for key in held]
        return [(function, recipe) for function, recipe in recipes if recipe]

    def _spares(self, holders: set[int]) -> set[int]:
        """Small, unchanged things beside the changed ones, such as the early entries of a history.

        After a restart they may not exist, and then they are made from the snapshot.
        """
        graph, adapters, spares = self._graph, self._baseline.adapters, set[int]()
        for start in {key for holder in holders for key in graph.held.get(holder, ())} - holders:
            members = [start]
            for key in members:
                obj = graph.objects[key]
                size = memory_size(obj, adapters)  # 0 for device memory that the cell has let go of
                bulky = size == 0 or size > _SPARE_BYTES or (type(obj) in (list, dict) and len(obj) > 10_000)
                if bulky or len(members) > _SPARE_OBJECTS:
                    break
                if not isinstance(obj, type) and not callable(obj):
                    members += graph.held.get(key, ())
            else:
                spares.update(key for key in members if adapters[type(graph.objects[key])].blank)
        return spares & graph.paths.keys()
