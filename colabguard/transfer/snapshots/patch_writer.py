"""Child process: write snapshots as patches, for a cell that has copies of the notebook's variables."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colabguard.compat.bytecode import PYTHON
from colabguard.model.units import MIB
from colabguard.transfer import process_settings
from colabguard.transfer.adapters.code import recipe_of_stateless
from colabguard.transfer.adapters.memory import MemoryComponent
from colabguard.transfer.buffers.devices import devices_in_use
from colabguard.transfer.buffers.mailboxes import Meter
from colabguard.transfer.buffers.store import Store
from colabguard.transfer.changes import Changes
from colabguard.transfer.graph import locations, paths
from colabguard.transfer.graph.baseline import Baseline
from colabguard.transfer.namespace import bulk_work
from colabguard.transfer.pickling.components import Link, Patch
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.pickling.writer import Writer
from colabguard.transfer.receive import CODE, Received
from colabguard.transfer.send import OBJECTS
from colabguard.transfer.snapshots.anchors import Anchor, memory_size, write_anchors
from colabguard.transfer.snapshots.format import LoadedSnapshot, SnapshotState, SnapshotWriter, Written

_SMALL_BYTES = 4096
_SMALL_OBJECTS = 64


@dataclass
class _Resumed:
    """What the snapshot that a cell has resumed from had changed, without any of its content."""

    changes: Changes = field(default_factory=Changes)
    anchors: list[Anchor] = field(default_factory=list)
    anchored: list[Any] = field(default_factory=list)


class _Graph:
    """The objects as they were sent: one path to each, and all that hold it."""

    def __init__(self, roots: dict[Any, Any], baseline: Baseline, resumed: _Resumed) -> None:
        """Find the paths. They may lead over the anchors of `resumed`, but not over what it has changed.

        The run that took it may have sent its work back, and after a restart that is gone.
        """
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, tuple[int | None, Link]] = {}
        self.holders: dict[int, list[int]] = {}
        self.held: dict[int, list[int]] = {}
        known = baseline.numbers
        fixtures = set(map(id, baseline.namespace.fixtures()))
        anchored = {id(obj) for obj in resumed.anchored if type(obj) is not Placeholder}
        patched = {id(patch.target) for patch in resumed.changes.patches}
        queue = deque[int]()
        later = deque[int]()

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
            if name in resumed.changes.bound:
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
                self.objects[key] = vars(owner)
                self.paths[key] = id(owner), ("attr", "__dict__")

    def closure(self, keys: Iterable[int], through: Callable[[int], bool] = lambda key: True) -> set[int]:
        """Return these keys, and those of their holders, and so on upward while `through` allows."""
        found = set(keys)
        pending = list(keys)
        while pending:
            key = pending.pop()
            if through(key):
                new = set(self.holders.get(key, ())) - found
                pending += new
                found |= new
        return found


class _AnchoringWriter(Writer):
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
            obj = self.graph.objects[key]
            holder, link = self.graph.paths[key]
            parent = -1 if holder is None else self._anchor(holder)
            anchor = Anchor(parent, link, type(obj).__name__, memory_size(obj, self.adapters))
            self.anchors[key] = len(self.anchors), anchor
        return self.anchors[key][0]


class PatchWriter(SnapshotWriter):
    """A writer of what a cell has changed in each object since the notebook sent it."""

    def __init__(self, received: Received) -> None:
        self._received = received
        self._baseline = received.baseline
        self._resumed = _Resumed()

    def continue_from(self, snapshot: LoadedSnapshot) -> None:
        changes = snapshot.changes
        patches = [patch._replace(content=None) for patch in changes.patches]
        without_content = Changes(dict.fromkeys(changes.bound), changes.deleted, patches)
        self._resumed = _Resumed(without_content, snapshot.anchors, snapshot.anchored)

    def expected_seconds(self) -> float:
        size = sum(span.size for span in self._baseline.inbox.spans)
        for_buffers = min(1.0, size / (500 * MIB))  # most large ones turn out to be data that is only read
        return 0.02 + 1e-5 * len(self._baseline.objects) + for_buffers

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(self._received.arrived, self._baseline, self._resumed)

    def write(
        self, folder: Path, store: Store, state: SnapshotState, local_models: dict[str, Any], meter: Meter
    ) -> Written:
        baseline = self._baseline
        generators = process_settings.capture(process_settings.GENERATORS)
        made_here = {name: value for name, value in local_models.items() if id(value) not in baseline.numbers}
        with bulk_work(), (folder / OBJECTS).open("wb") as file:
            changes = baseline.changes()
            graph = self._graph
            bound, deleted = self._received.bindings()
            now = {
                place: locations.read(baseline.namespace, place)
                for place in (*self._resumed.changes.bound, *self._resumed.changes.deleted)
            }
            deleted += [
                name for name, value in now.items() if value is locations.NOTHING and isinstance(name, str)
            ]
            now = {place: value for place, value in now.items() if value is not locations.NOTHING}
            bound |= {name: value for name, value in now.items() if isinstance(name, str)} | made_here
            rebound = {place: value for place, value in now.items() if not isinstance(place, str)}
            rebound |= self._received.rebound_module_data()
            graph.add_dicts(baseline.lent_dicts())
            changed = {(id(obj), type(component)) for obj, component in changes}
            changed |= {(id(patch.target), type(patch.component)) for patch in self._resumed.changes.patches}
            keys = {key for key, _ in changed if key in graph.objects}
            # An object without a path is written whole, so its holders must be set to the copy.
            forced = graph.closure(keys - graph.paths.keys(), lambda key: key not in graph.paths) - keys
            holders = graph.closure(keys) & graph.paths.keys()
            targets = [graph.objects[key] for key in holders | self._small_neighbours(holders)]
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
            writer = _AnchoringWriter(
                file,
                baseline.namespace,
                "snapshot",
                baseline.adapters,
                baseline=baseline,
                attach=self._received.attachable(bound),
            )
            writer.graph = graph
            writer.anchors = {}
            writer.dump([(writer.persistent_id(obj), recipe) for obj, recipe in blanks])
            writer.dump((bound | rebound, deleted, patches, state.to_stored(), generators))
            file.write(writer.trailer())
            writer.outbox.write(folder, store, meter)
            write_anchors(folder, (anchor for _, anchor in writer.anchors.values()))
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
        """Return the stateless functions that the changed objects hold, each with a recipe.

        The recipe is for when its path leads nowhere. A hook lies under a serial number, which is another one
        when the set-up cell has run again.
        """
        graph = self._graph
        held = {key for holder in holders for key in graph.held.get(holder, ())} & graph.paths.keys()
        recipes = [(graph.objects[key], recipe_of_stateless(graph.objects[key])) for key in held]
        return [(function, recipe) for function, recipe in recipes if recipe]

    def _small_neighbours(self, holders: set[int]) -> set[int]:
        """Return small, unchanged things beside the changed ones, such as the early entries of a history.

        After a restart they may not exist, and then they are made from the snapshot.
        """
        graph = self._graph
        adapters = self._baseline.adapters
        neighbours = set[int]()
        for start in {key for holder in holders for key in graph.held.get(holder, ())} - holders:
            members = [start]
            for key in members:
                obj = graph.objects[key]
                size = memory_size(obj, adapters)  # 0 for device memory that the cell has let go of
                bulky = size == 0 or size > _SMALL_BYTES or (type(obj) in (list, dict) and len(obj) > 10_000)
                if bulky or len(members) > _SMALL_OBJECTS:
                    break
                if not isinstance(obj, type) and not callable(obj):
                    members += graph.held.get(key, ())
            else:
                neighbours.update(key for key in members if adapters[type(graph.objects[key])].blank)
        return neighbours & graph.paths.keys()
