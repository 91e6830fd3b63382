"""In the child: the objects as they arrived, to find out afterwards which of them changed.

There may be millions, so they are compared a thousand at a time, as flat lists, at C speed.
"""

from __future__ import annotations

import bisect
import functools
import io
import itertools
import operator
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from colabguard.code.origins import is_importable
from colabguard.log import log
from colabguard.model.errors import describe
from colabguard.transfer.adapters.instances import is_dict_lent
from colabguard.transfer.adapters.memory import MemoryComponent
from colabguard.transfer.adapters.registry import AdapterCache
from colabguard.transfer.buffers.devices import device_support, devices_in_use
from colabguard.transfer.buffers.mailboxes import Inbox
from colabguard.transfer.buffers.regions import Region
from colabguard.transfer.buffers.store import fingerprint_of
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.components import Attributes, StateComponent, own_dict
from colabguard.transfer.pickling.placeholder import kind_of
from colabguard.transfer.pickling.writer import Writer

_BATCH = 1024
_flatten = itertools.chain.from_iterable
_PLAIN = (list, dict, set)
_BULK = {str, tuple, bytes}  # most objects are these, and cannot change


class _Batch:
    """The views of one component of some objects of one type."""

    def __init__(self, objects: list[Any], component: StateComponent, baseline: Baseline) -> None:
        self.objects = objects
        self.component = component
        views = component.views(objects, baseline)
        self._sizes = [] if component.by_value else list(map(len, views))
        self._members = views if component.by_value else list(_flatten(views))
        self._values = list(_flatten(map(dict.values, views))) if component.mapping else []

    def lists(self) -> list[list[Any]]:
        """Return all the lists through which the batch holds objects."""
        return [self.objects, self._members, self._values]

    def changed(self, baseline: Baseline) -> Iterator[tuple[Any, Any]]:
        """Yield each changed object, with its old view."""
        views = self.component.views(self.objects, baseline)
        if self.component.by_value:
            yield from (
                (o, old) for o, old, new in zip(self.objects, self._members, views, strict=True) if old != new
            )
        elif not self._same(views, self._sizes, self._members, self._values):
            ends = itertools.accumulate(self._sizes)
            for obj, view, size, end in zip(self.objects, views, self._sizes, ends, strict=True):
                members = self._members[end - size : end]
                values = self._values[end - size : end]
                if not self._same([view], [size], members, values):
                    yield obj, dict(zip(members, values, strict=True)) if self.component.mapping else members

    def _same(self, views: list[Any], sizes: list[int], members: list[Any], values: list[Any]) -> bool:
        return (
            list(map(len, views)) == sizes
            and all(map(operator.is_, _flatten(views), members))
            and (not values or all(map(operator.is_, _flatten(map(dict.values, views)), values)))
        )


class Baseline:
    """The objects as they arrived in the child, against which the cell's changes are found."""

    def __init__(self, objects: list[Any], namespace: Namespace, inbox: Inbox, unwatched: set[int]) -> None:
        self.objects = objects
        self.namespace = namespace
        self.inbox = inbox
        self.adapters = AdapterCache()
        self.taken = False
        self._ranges: dict[int, list[tuple[int, int]]] = {}
        self._digests: dict[int, bytes] = {}
        self._changed: dict[tuple[int, type], Any] = {}
        # By id, with the error: objects of which the last `changes` could not tell whether they changed.
        self.unreadable: dict[int, tuple[object, str]] = {}
        self._references: Counter[int] | None = None  # ours to each object with device memory, by id
        objects[: Writer.FIXTURES] = [None] * Writer.FIXTURES
        self._on_devices = self._with_device_memory()
        if self._on_devices:
            self._drop_scaffolding()
        self.by_type = self._group(unwatched)
        self._batches = [
            _Batch(group[start : start + _BATCH], component, self)
            for cls, group in self.by_type.items()
            for component in self.adapters[cls].components
            for start in range(0, len(group), _BATCH)
        ]
        self.taken = True

    def _with_device_memory(self) -> list[Any]:
        if not devices_in_use():
            return []
        found = [obj for obj in self.objects if type(obj) not in _BULK and type(obj) not in _PLAIN]
        return [obj for devices in device_support() for obj in filter(devices.has_device_memory, found)]

    def _drop_scaffolding(self) -> None:
        """Let go of the tuples, lists and dicts from which objects were built.

        They would keep those objects in use for ever.
        """
        objects = self.objects
        lonely = next(map(sys.getrefcount, [{}]))
        while unused := [
            number
            for number, count in enumerate(map(sys.getrefcount, objects))
            if count == lonely and type(objects[number]) in (tuple, list, dict)
        ]:
            for number in unused:
                objects[number] = None

    def free_abandoned(self, roots: Iterable[object]) -> list[Any]:
        """Empty the device storages that only this keeps alive, such as the gradients from before the cell.

        Returns them and their tensors. One that has changed is kept, as the notebook may still use it.
        `roots` are further references of the caller's.
        """
        if not self._on_devices:
            return []
        if self._references is None:
            lists = [
                self.objects,
                roots,
                *self.by_type.values(),
                *(part for batch in self._batches for part in batch.lists()),
            ]
            wanted = set(map(id, self._on_devices))
            self._references = Counter(filter(wanted.__contains__, map(id, _flatten(lists))))
        freed = []
        for devices in device_support():
            for storage, *tensors in devices.abandoned(self._on_devices, self._references):
                number = self.inbox.owners.get(id(storage))
                if number is not None and not self.inbox.changes(number, self._region_of(storage)):
                    del self.inbox.owners[id(storage)]
                    devices.resize(storage, 0)
                    freed += [storage, *tensors]
                settled = set(map(id, (storage, *tensors)))
                self._on_devices = [obj for obj in self._on_devices if id(obj) not in settled]
        return freed

    def _region_of(self, storage: object) -> Region:
        components = self.adapters[type(storage)].components
        return next(each for each in components if isinstance(each, MemoryComponent)).region(storage)

    def _group(self, unwatched: set[int]) -> dict[type, list[Any]]:
        found = [obj for obj in self.objects if type(obj) not in _BULK]
        # What only these two lists hold was scaffolding of the pickle, such as an instance's state.
        lonely = next(map(sys.getrefcount, [{}])) + 1
        held = list(map(operator.gt, map(sys.getrefcount, found), itertools.repeat(lonely)))
        by_type: defaultdict[type, list[Any]] = defaultdict(list)
        for obj in itertools.compress(found, held):
            by_type[type(obj)].append(obj)
        groups = {cls: group for cls, group in by_type.items() if self.adapters[cls].components}
        for cls in groups:
            if issubclass(cls, type) or cls is types.FunctionType:
                groups[cls] = [obj for obj in groups[cls] if not is_importable(obj)]
            elif unwatched and not unwatched.isdisjoint(map(id, groups[cls])):
                groups[cls] = [obj for obj in groups[cls] if id(obj) not in unwatched]
        return groups

    @functools.cached_property
    def numbers(self) -> dict[int, int]:
        """The number of each object, by its id.

        It is built only when needed: most cells return nothing that refers to old objects.
        """
        numbers = dict(zip(map(id, self.objects), itertools.count()))
        numbers.pop(id(None), None)
        return numbers

    def lent_dicts(self) -> dict[int, Any]:
        """Return the objects whose `__dict__` the cell has taken out with `vars`, by the id of that dict."""
        groups = (
            group
            for cls, group in self.by_type.items()
            if any(isinstance(component, Attributes) for component in self.adapters[cls].components)
        )
        lenders = filter(is_dict_lent, _flatten(groups))
        return {key: obj for obj in lenders if (key := id(own_dict(obj))) not in self.numbers}

    def changes(self) -> list[tuple[Any, StateComponent]]:
        """Return each object that differs from how it arrived, once for each component that does."""
        self._ranges = {}
        self._digests = {}
        self._changed = {}
        self.unreadable = {}
        vars(self).pop("_owners", None)
        found = []
        for batch in self._batches:
            for obj, old in batch.changed(self):
                if (id(obj), type(batch.component)) not in self._changed:
                    self._changed[id(obj), type(batch.component)] = old
                    found.append((obj, batch.component))
                    self.unreadable.pop(id(obj), None)
        return found

    def before(self, obj: object, component: StateComponent) -> Any:
        """Return the view with which an object arrived, if the last `changes` found it changed."""
        return self._changed.get((id(obj), type(component)))

    def changed_ranges(self, owner: object, component: MemoryComponent) -> list[tuple[int, int]]:
        if id(owner) not in self.inbox.owners:
            return []
        if not self.taken:
            self.inbox.note_arrival(self.inbox.owners[id(owner)], component.region(owner))
            return []
        if id(owner) not in self._ranges:
            self._ranges[id(owner)] = self.inbox.changes(
                self.inbox.owners[id(owner)], component.region(owner)
            )
        return self._ranges[id(owner)]

    def enclosing(self, region: Region) -> tuple[object, StateComponent, int] | None:
        """Return the old storage or array that holds this memory, its component, and the offset in it."""
        index = bisect.bisect_right(self._owners, region.address, key=lambda entry: entry[0].address)
        for home, component in reversed(self._owners[max(0, index - 8) : index]):
            if region.address + region.size <= home.address + home.size and home.owner is not region.owner:
                return home.owner, component, region.address - home.address
        return None

    @functools.cached_property
    def _owners(self) -> list[tuple[Region, StateComponent]]:
        owners = [
            (batch.component.region(obj), batch.component)
            for batch in self._batches
            if hasattr(batch.component, "region")
            for obj in batch.objects
            if id(obj) in self.inbox.owners
        ]
        return sorted((entry for entry in owners if not entry[0].device), key=lambda entry: entry[0].address)

    def fingerprints(self, obj: object, parts: Callable[[Any], tuple[Any, ...]]) -> tuple[bytes, ...]:
        try:
            return tuple(map(self._fingerprint, parts(obj)))
        except Exception as error:
            log.debug("%s has no fingerprint", kind_of(obj), exc_info=True)
            self.unreadable[id(obj)] = obj, describe(error)
            return ()

    def _fingerprint(self, value: object) -> bytes:
        if value is None:
            return b""
        file = io.BytesIO()
        writer = _Fingerprinter(file, self.namespace, "trial", self.adapters, baseline=self)
        writer.root = value
        writer.dump(value)
        regions = "".join(map(fingerprint_of, writer.outbox.regions)).encode()
        return xxhash.xxh3_128_digest(file.getbuffer()) + regions

    def reference(self, obj: object) -> object:
        """Return what stands for an object in a fingerprint, or None to go into it.

        Containers are always gone into: the notebook's counterpart of one may be a temporary
        that `__getstate__` made, and patching that alone would change nothing.
        """
        if type(obj) not in _PLAIN:
            return self.numbers.get(id(obj))
        if len(obj) < 256 or id(obj) not in self.numbers:  # type: ignore[arg-type]
            return None
        if id(obj) not in self._digests:
            self._digests[id(obj)] = b""  # it may hold itself
            self._digests[id(obj)] = self._fingerprint(obj)
        return self._digests[id(obj)]


class _Fingerprinter(Writer):
    root: object
    baseline: Baseline

    def persistent_id(self, obj: object) -> object:
        if type(obj) is str:
            return obj  # whether equal strings are one object must not matter
        if type(obj) in (int, float, bytes, tuple) or (obj is self.root and type(obj) in _PLAIN):
            return None
        return self.baseline.reference(obj)
