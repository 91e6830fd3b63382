"""In the child: take in the notebook's variables, and afterwards write what the cell changed."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cloudpickle

from colabguard.model.errors import CannotCross
from colabguard.transfer import ambient, class_code, paths, places
from colabguard.transfer.absent import kind_of
from colabguard.transfer.adapters.jupyter import forget_comms
from colabguard.transfer.baseline import Baseline
from colabguard.transfer.buffers import Inbox, Meter
from colabguard.transfer.code import new_class
from colabguard.transfer.facets import Patch
from colabguard.transfer.reader import Reader
from colabguard.transfer.send import OBJECTS, Header
from colabguard.transfer.site import Site, bulk_work
from colabguard.transfer.store import Store
from colabguard.transfer.writer import DUMP_ERRORS, Writer, crosses, trial

_VALUES = (int, float, bool, type(None))
CODE = (types.ModuleType, types.FunctionType, type)


def import_quietly(names: Iterable[str]) -> None:
    """Replay imports. One that fails here fails again, with its reason, if the cell needs it."""
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)


class Received:
    def __init__(self, site: Site, folder: Path, header: Header, meter: Meter) -> None:
        self.site = site
        self._comms = places.comms(site)
        self._displaced: dict[places.Place, Any] = {}
        self._handled: list[Any] = []
        self._dicts: dict[int, int] = {}
        self._class_code, self._local_modules = header.class_code, header.local_modules
        self.places: dict[places.Place, Any] = {}
        import_quietly(header.submodules)
        with bulk_work(), (folder / OBJECTS).open("rb") as file:
            reader = Reader(file, site, Inbox(folder, lazy=header.lazy, meter=meter))
            batch, first = reader.read()
            self.extra = first["extra"]
            self.places.update(batch)
            while (more := reader.read()) is not None:
                self.places.update(more[0])
            self.places.update({name: site.namespace[name] for name in reader.bound})
            for place, value in self.places.items():
                self._displaced[place] = places.read(site, place)
                places.write(site, place, value)
            self._keep_alive = reader.keep_alive  # until `release`
            self.baseline = Baseline(reader.finish(), site, reader.inbox, reader.unwatched)
        self._arrived_comms = places.comms(site)
        self._modules = set(sys.modules)
        self.problems = ambient.apply(header.ambient, ambient.LATE, whole=True)
        self._ambient = {name: values for name, values in ambient.capture().items() if name in header.ambient}

    def refuse_other_code(self, *, modules_were_edited: bool) -> None:
        if found := class_code.first_difference(self._class_code, modules_were_edited=modules_were_edited):
            raise CannotCross(
                f"`{found.method}` has other code in the guarded cell's process than in the notebook, so the "
                f"cell would compute something else. It did not run.\n  In the notebook: {found.there}\n"
                f"  In the guarded process: {found.here}\n"
                "A library has patched the class at run time, as Unsloth and `mlflow.autolog` do, or was "
                "upgraded after its import. Load the model and use it within one guarded cell, or run "
                "the cell without %%guarded. `%guard reset` takes back a patch that a guarded cell made."
            )

    def bindings(self) -> tuple[dict[str, Any], list[str]]:
        """The names that the cell has bound, and those that it has deleted."""
        now, sent = self.site.variables(), self.places
        bound = {name: value for name, value in now.items() if sent.get(name, places.NOTHING) is not value}
        return bound, [name for name in sent if isinstance(name, str) and name not in self.site.namespace]

    def attachable(self, bound: dict[Any, Any]) -> Callable[[str], bool]:
        """New functions take along the new code that they name: unpickling may call them."""
        return lambda name: name in bound and issubclass(type(bound[name]), CODE)

    def _module_data(self) -> Iterable[places.Place]:
        """Of the user's modules that the notebook sent, or that the cell has imported."""
        return places.module_data(
            module
            for module in places.local_modules()
            if module.__name__ in self._local_modules or module.__name__ not in self._modules
        )

    def rebound_module_data(self) -> dict[Any, Any]:
        """What the cell has assigned there, such as `CFG.step`, and can cross."""
        now = {place: places.read(self.site, place) for place in self._module_data()}
        return {
            place: value
            for place, value in now.items()
            if value is not self.places.get(place, places.NOTHING) and crosses(self.site, value)
        }

    def _other_places(
        self, assignments: Iterable[tuple[str, ...]], notes: list[str]
    ) -> dict[places.Place, Any]:
        site, changed = self.site, {}
        candidates = {
            *(place for place in self.places if not isinstance(place, str)),
            *places.handlers(),
            *places.assigned(site, assignments),
            *self._module_data(),
            *places.magics(site),
            *(("callback", name) for name in places.colab_callbacks),
            *(places.comms(site) - self._arrived_comms),
        }
        for place in candidates:
            value = places.read(site, place)
            if value is self.places.get(place, places.NOTHING) or value is places.NOTHING:
                continue
            if place[0] == "comm" or id(value) in self.baseline.numbers or crosses(site, value):
                changed[place] = value
                if place[0] not in ("attribute", "callback"):
                    self._displaced.setdefault(place, [] if place[0] == "handlers" else places.NOTHING)
            elif not places.module_of(place):
                notes.append(f"`{places.name_of(place)}` cannot cross, so it is set for guarded cells only.")
        return changed

    def write_changes(
        self, folder: Path, assignments: Iterable[tuple[str, ...]], extra: Any, meter: Meter
    ) -> int:
        """Returns the size of the buffers written."""
        notes: list[str] = []
        settings = ambient.difference(self._ambient, ambient.hand_over(notes))
        with bulk_work():
            names, deleted = self.bindings()
            bound: dict[Any, Any] = names | self._other_places(assignments, notes)
            patches = []
            # `Sent.object` takes the complement of an object's number for its `__dict__`.
            self._dicts = {
                key: ~self.baseline.numbers[id(obj)] for key, obj in self.baseline.lent_dicts().items()
            }
            for obj, facet in self.baseline.changes():
                try:
                    patches.append(Patch(obj, facet, facet.difference(obj, self.baseline)))
                except Exception:
                    notes.append(f"{self._name(obj)} changed in a way that cannot cross, and is as it was.")
            try:
                writer = self._dump(folder, (bound, deleted, patches, extra), set())
            except DUMP_ERRORS:
                values = [
                    *bound.values(),
                    *extra.values(),
                    *(held for patch in patches for held in patch.held()),
                ]
                faulty = {
                    id(value) for value in values if self._is_new(value) and trial(self.site, value) is None
                }
                writer = self._dump(folder, (bound, deleted, patches, extra), faulty)
            writer.outbox.write(folder, Store(folder / "store"), meter)
            left = self._keep(writer, notes)
            notes += dict.fromkeys(writer.notes)
            code = class_code.fingerprint(
                [*writer.classes, *(cls for cls, _ in class_code.classes_in(self._class_code))]
            )
            if any(map(_has_finalizer, writer.handlings)):
                self._handled = writer.numbered()
        early = {name: settings.pop(name) for name in ambient.EARLY if name in settings}
        # One by one, as unpickling torch's would import torch into a notebook that has no use for it.
        late = {name: cloudpickle.dumps(values) for name, values in settings.items()}
        (folder / "summary").write_bytes(pickle.dumps((early, late, left, notes, code)))
        return meter.total

    def _is_new(self, value: object) -> bool:
        return type(value) not in _VALUES and id(value) not in self.baseline.numbers

    def _dump(self, folder: Path, changes: tuple[Any, ...], faulty: set[int]) -> Writer:
        bound, _, patches, extra = changes
        only_values = not patches and all(
            type(value) in _VALUES for value in [*bound.values(), *extra.values()]
        )
        with (folder / OBJECTS).open("wb") as file:
            cls = Writer if only_values else _ChangeWriter
            writer = cls(file, self.site, "back", baseline=self.baseline, attach=self.attachable(bound))
            if isinstance(writer, _ChangeWriter):
                writer.numbers = self.baseline.numbers | self._dicts if self._dicts else self.baseline.numbers
                writer.faulty = faulty
            writer.dump(changes)
        return writer

    def _name(self, obj: object) -> str:
        found = paths.find(self.site, self.site.variables(), {id(obj)})
        return f"`{found[id(obj)]}`" if found else kind_of(obj).capitalize()

    def _keep(self, writer: Writer, notes: list[str]) -> dict[str, str]:
        """Hold on to what stays behind. Returns a description for each token."""
        if not writer.blocked:
            return {}
        found = paths.find(self.site, self.site.variables(), writer.blocked.keys())
        left, named = {}, []
        for key, (obj, token) in writer.blocked.items():
            assert token is not None
            self.site.kept[token] = obj
            left[token] = f"`{found[key]}` ({kind_of(obj)})" if key in found else kind_of(obj).capitalize()
            # What a tqdm bar has run through is not worth a note under every training cell.
            if key in found and not found[key].endswith(".iterable"):
                named.append(left[token])
        if named:
            more = f" and {len(named) - 4} more" if len(named) > 4 else ""
            notes.append(f"Stayed behind, for later guarded cells only: {', '.join(named[:4])}{more}.")
        return left

    def release(self) -> None:
        """Let go of the copies, without their `__del__` closing or deleting what the notebook's use."""
        copies = [obj for cls, group in self.baseline.by_type.items() if _has_finalizer(cls) for obj in group]
        kept = set(map(id, self.site.kept.values()))
        _disarm(copies + [obj for obj in self._handled if _has_finalizer(type(obj)) and id(obj) not in kept])
        forget_comms({place[1] for place in self._comms})
        for place, value in self._displaced.items():
            if not isinstance(place, str):
                places.write(self.site, place, value)
        vars(self).clear()


class _ChangeWriter(Writer):
    """Writes what the notebook sent as its number."""

    numbers: dict[int, int]
    faulty: set[int]

    def persistent_id(self, obj: object) -> object:
        if id(obj) in self.faulty:
            return self.leave(obj)
        return self.numbers.get(id(obj))


def _has_finalizer(cls: type) -> bool:
    return isinstance(getattr(cls, "__del__", None), types.FunctionType)


def _disarm(objects: Iterable[object]) -> None:
    harmless: dict[type, type] = {}
    for obj in objects:
        cls = type(obj)
        with contextlib.suppress(Exception):
            if cls not in harmless:
                body = {"__del__": lambda self: None, "__slots__": (), "__module__": cls.__module__}
                harmless[cls] = new_class(type(cls), cls.__name__, (cls,), body)
            object.__setattr__(obj, "__class__", harmless[cls])
