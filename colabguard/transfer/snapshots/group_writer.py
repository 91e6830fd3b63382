"""Child process: write snapshots as whole groups, for variables that live in the child.

Nothing is noted of single objects before a cell, as that would cost time and keep them alive. So a
snapshot holds each group that differs from the last checkpoint, whole, and restoring binds its variables
anew. Anchors stand for the rest: unchanged groups and large buffers, classes, and what cannot be stored.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any

from colabguard.compat.bytecode import PYTHON
from colabguard.transfer import process_settings
from colabguard.transfer.adapters.registry import AdapterCache, Nowhere
from colabguard.transfer.buffers.mailboxes import LARGE, Meter
from colabguard.transfer.buffers.store import Digests, Store
from colabguard.transfer.checkpoint.grouping import pool_of
from colabguard.transfer.checkpoint.pickles import Entry, GroupPickle, MaskingWriter
from colabguard.transfer.checkpoint.tracking import Tracker
from colabguard.transfer.graph import locations, paths
from colabguard.transfer.graph.live_parts import form_of
from colabguard.transfer.namespace import Namespace, bulk_work
from colabguard.transfer.pickling.components import Link
from colabguard.transfer.pickling.placeholder import Placeholder, kind_of
from colabguard.transfer.receive import CODE
from colabguard.transfer.send import OBJECTS
from colabguard.transfer.snapshots.anchors import Anchor, buffers_needed, write_anchors
from colabguard.transfer.snapshots.format import LoadedSnapshot, SnapshotState, SnapshotWriter, Written

Routes = dict[int, tuple[object, list[Link]]]  # by id: an object, and the links that find it again


class _AnchoringWriter(MaskingWriter):
    """A writer that writes an anchor for each object that `routes` has.

    `seen` gets the objects among `foreign` that it meets.
    """

    routes: Routes
    foreign: Collection[int]
    seen: dict[int, object]
    anchors: dict[tuple[int, Link], Anchor]
    numbers: dict[tuple[int, Link], int]

    def persistent_id(self, obj: object) -> object:
        if id(obj) in self.routes:
            return self._number(obj, self.routes[id(obj)][1])
        if id(obj) in self.foreign:
            self.seen[id(obj)] = obj
            return -1
        return super().persistent_id(obj)

    def _number(self, obj: object, links: list[Link]) -> int:
        number = -1
        for at, link in enumerate(links, 1):
            kind = type(obj).__name__ if at == len(links) else ""
            key = number, link
            self.anchors.setdefault(key, Anchor(number, link, kind, -1))
            number = self.numbers.setdefault(key, len(self.numbers))
        return number


class GroupWriter(SnapshotWriter):
    """A writer of each group of variables that a cell has changed since the last checkpoint."""

    def __init__(self, namespace: Namespace, tracker: Tracker) -> None:
        self._namespace = namespace
        self._tracker = tracker
        # Unlike an id, these cannot be mistaken for a later value, and holding them costs nothing.
        self.plain_values = {
            name: value for name, value in namespace.variables().items() if pool_of(value) is not None
        }
        self.written_to: Path | None = None  # the folder of the run's snapshots, once there is one
        self.in_every_snapshot: set[str] | None = None
        self.buffer_holders: dict[str, str] = {}  # by the digest of a large one from before the cell
        self._resumed: set[str] = set()
        self._lasting_buffers: set[str] | None = None

    def continue_from(self, snapshot: LoadedSnapshot) -> None:
        variables = {name for name in snapshot.changes.bound if isinstance(name, str)}
        self._resumed = variables.union(snapshot.state.replaced)
        if snapshot.state.mode == "groups":
            self._lasting_buffers = buffers_needed(snapshot.anchors)

    def expected_seconds(self) -> float:
        return 0.02 + 2 * sum(group.seconds for group in self._tracker.suspects() if group.key)

    def write(
        self, folder: Path, store: Store, state: SnapshotState, local_models: dict[str, Any], meter: Meter
    ) -> Written:
        self.written_to = folder.parent
        extra = state.to_stored()
        digests = Digests()
        generators = process_settings.capture(process_settings.GENERATORS)
        entries = self._tracker.entries()
        with bulk_work():
            changed, unchanged = self._compare(entries, digests)
            bound, routes = self._bindings(entries, changed)
            bound |= local_models
            deleted = [name for name in changed - entries.keys() if name.isidentifier()]
            unsaved = self._add_unchanged(unchanged, bound, (bound, extra), routes)
            unsaved += self._add_live_parts(bound, extra, sorted(changed), routes, digests)
            state = dataclasses.replace(state, mode="groups", replaced=sorted(changed), unsaved=unsaved)
            with (folder / OBJECTS).open("wb") as file:
                writer = self._writer(file, routes)
                writer.dump([])
                writer.dump((bound, deleted, [], state.to_stored(), generators))
                file.write(writer.trailer())
            writer.outbox.write(folder, Store(store.folder, digests), meter)
        write_anchors(folder, writer.anchors.values())
        self.in_every_snapshot = (
            changed if self.in_every_snapshot is None else self.in_every_snapshot & changed
        )
        data = [
            locations.name_of(location)
            for location, value in bound.items()
            if not issubclass(type(value), CODE) and not locations.name_of(location).endswith("defaults__")
        ]
        return Written(PYTHON if writer.code_files else "", data, sorted(writer.outbox.stored), [], {})

    def _compare(self, entries: dict[str, Entry], digests: Digests) -> tuple[set[str], list[GroupPickle]]:
        """Return the names whose values differ from the checkpoint's, and the groups in reach that do not."""
        tracker = self._tracker
        unchanged = []
        changed = tracker.rebound(entries) - self.plain_values.keys()
        changed |= self._resumed & entries.keys()
        changed |= {
            name
            for name, value in self.plain_values.items()
            if entries.get(name, (name, entries))[1] is not value
        }
        for group in tracker.suspects() | {
            tracker.groups[name] for name in changed if name in tracker.groups
        }:
            if group.is_pool or not group.key:
                continue
            if changed.isdisjoint(group.names) and (pickled := tracker.as_it_was(group, entries, digests)):
                unchanged.append(pickled)
            else:
                changed.update(group.names)
        return changed, unchanged

    def _bindings(self, entries: dict[str, Entry], changed: set[str]) -> tuple[dict[Any, Any], Routes]:
        """Return what to bind, and anchors for earlier cells' classes and functions, which may be edited."""
        bound: dict[Any, Any] = {}
        routes: Routes = {}
        rebound = self._tracker.rebound(entries)
        for name, (location, value) in entries.items():
            is_old_code = (
                location == name
                and name not in rebound
                and issubclass(type(value), type | types.FunctionType)
            )
            if is_old_code and pool_of(value) is None and not getattr(value, "__closure__", None):
                routes.setdefault(id(value), (value, [("global", name)]))
                if name in changed:
                    bound |= {
                        place: locations.read(self._namespace, place) for place in locations.data_of(value)
                    }
            elif name in changed and (location == name or locations.address_of(location)):
                bound[location] = value
        return bound, routes

    def _add_unchanged(
        self, groups: list[GroupPickle], bound: dict[Any, Any], content: Any, routes: Routes
    ) -> list[str]:
        """Anchor what the content holds of these groups.

        Returns the paths of what in them may have changed unseen.
        """
        roots = {
            name: value for group in groups for name, (place, value) in group.entries.items() if place == name
        }
        blocked = {key for group in groups for key in group.writer.blocked.keys() - group.writer.excused}
        foreign = {id(obj) for group in groups for obj in group.objects()} - routes.keys()
        while True:  # what has no path is written whole, and may hold more
            writer = self._writer(Nowhere(), routes, foreign)
            writer.dump(content)
            if not writer.seen:
                break
            found = paths.find_links(self._namespace, roots, writer.seen.keys())
            routes |= {
                key: (writer.seen[key], route) for key, links in found.items() if (route := _as_route(links))
            }
            foreign -= writer.seen.keys()
        # A generator's position may have moved on, and resuming must know that it cannot put that back.
        bound |= {name: Placeholder(kind_of(value)) for name, value in roots.items() if id(value) in blocked}
        inner = paths.find(self._namespace, roots, blocked - set(map(id, roots.values())))
        return list(filter(paths.is_worth_naming, inner.values()))

    def _add_live_parts(
        self, bound: dict[Any, Any], extra: Any, changed: list[str], routes: Routes, digests: Digests
    ) -> list[str]:
        """Anchor the large buffers that are as they were, and what cannot be stored.

        Returns the paths of what cannot be stored.
        """
        writer = self._writer(Nowhere(), routes)
        writer.dump((bound, extra))
        names = tuple(name for name in changed if name in self._tracker.groups)
        holders = {key: name for name in names for key in self._tracker.groups[name].large_buffers}
        self.buffer_holders |= holders
        old = set(holders)
        old &= old if self._lasting_buffers is None else self._lasting_buffers
        for number, region in enumerate(writer.outbox.regions):
            if region.size >= LARGE and old and (content := digests(region)) in old:
                routes[id(region.owner)] = (
                    region.owner,
                    [("bytes", (names, form_of(region), content, number))],
                )
        roots = {name: value for name, value in bound.items() if isinstance(name, str)}
        inner = paths.find(self._namespace, roots, writer.blocked.keys() - set(map(id, roots.values())))
        for key, path in inner.items():
            routes[key] = writer.blocked[key][0], [("unsaved", (names, path))]
        return [
            path for key, path in inner.items() if key not in writer.excused and paths.is_worth_naming(path)
        ]

    def _writer(self, file: Any, routes: Routes, foreign: Collection[int] = ()) -> _AnchoringWriter:
        writer = _AnchoringWriter(file, self._namespace, AdapterCache())
        writer.routes = routes
        writer.foreign = foreign
        writer.seen = {}
        writer.anchors = {}
        writer.numbers = {}
        return writer


def _as_route(links: list[Link | None]) -> list[Link] | None:
    return None if None in links else list(filter(None, links))
