"""In the notebook: decode all that a cell changed, and only then patch the notebook's own objects."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colabguard.model.errors import describe
from colabguard.transfer import ambient, paths, places
from colabguard.transfer.absent import kind_of
from colabguard.transfer.buffers import Inbox, Meter
from colabguard.transfer.class_code import ClassCode, first_difference
from colabguard.transfer.facets import Patch
from colabguard.transfer.memory import Memory
from colabguard.transfer.reader import Reader
from colabguard.transfer.receive import import_quietly
from colabguard.transfer.send import OBJECTS, Sent
from colabguard.transfer.site import Site, bulk_work


@dataclass
class Changes:
    bound: dict[Any, Any] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    extra: Any = None
    settings: ambient.Values = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    class_code: ClassCode = field(default_factory=dict)  # as the child has it

    def apply(self, site: Site) -> dict[str, str]:
        """Returns why each object that could not be updated could not, by its name. The notes say so too."""
        with bulk_work():
            failed = []
            for target, facet, content in sorted(self.patches, key=lambda patch: patch.facet.order):
                try:
                    facet.apply(target, content)
                except Exception as error:
                    failed.append((target, describe(error)))
            for name in self.deleted:
                site.namespace.pop(name, None)
            for place, value in self.bound.items():
                places.write(site, place, value)
        self.notes += ambient.apply(self.settings, ambient.LATE)
        found = paths.find(site, site.variables(), {id(target) for target, _ in failed}) if failed else {}
        reasons = {
            f"`{found[id(target)]}`" if id(target) in found else kind_of(target).capitalize(): why
            for target, why in failed
        }
        for name, why in reasons.items():
            self.notes.append(f"{name} changed in the guarded cell, but could not be updated here ({why}).")
        return reasons

    def notes_on_code(self, *, modules_were_edited: bool) -> list[str]:
        """After `apply`, which brings the patches that the user's own code made."""
        if found := first_difference(self.class_code, modules_were_edited=modules_were_edited):
            return [
                f"`{found.method}` has other code in the guarded cell's process ({found.there}) than here "
                f"({found.here}). Such a patch does not cross, so plain cells may compute something else."
            ]
        return []

    def inverse(self, site: Site, skip: Collection[int]) -> Changes:
        """What would take these changes back, less the memory of the objects whose ids are in `skip`."""
        patches = [
            Patch(target, facet, facet.backup(target))
            for target, facet, _ in self.patches
            if not (isinstance(facet, Memory) and id(target) in skip)
        ]
        names = [name for name in (*self.bound, *self.deleted) if name in site.namespace]
        return Changes({name: site.namespace[name] for name in names}, patches=patches)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """What a module prints on import was seen when the cell imported it.

    The streams themselves stay, because the module may keep them for its logging.
    """
    streams = [
        stream for stream in (sys.stdout, sys.stderr) if "write" not in getattr(stream, "__dict__", ["write"])
    ]
    for stream in streams:
        vars(stream)["write"] = len
    try:
        yield
    finally:
        for stream in streams:
            vars(stream).pop("write", None)


def read_changes(site: Site, sent: Sent, folder: Path, meter: Meter) -> Changes:
    """If this raises, the notebook is as it was."""
    early, late, left, notes, code = pickle.loads((folder / "summary").read_bytes())
    before, generators = ambient.capture(early), ambient.capture(ambient.GENERATORS)
    ambient.apply(early, ambient.EARLY)  # what comes back may be imported from a new `sys.path`
    with bulk_work(), (folder / OBJECTS).open("rb") as file:
        reader = Reader(file, site, Inbox(folder, lazy=False, meter=meter), sent.object)
        try:
            with _silenced():
                bound, deleted, patches, extra = reader.read()
                # `import a.b` binds only `a`.
                import_quietly(
                    name for name in extra.get("imports") or () if name.partition(".")[0] in sys.modules
                )
        except BaseException:
            ambient.apply(before, ambient.EARLY, whole=True)
            raise
        finally:
            reader.unbind()
    for placeholder in reader.absent:
        if placeholder._token in left:
            placeholder._what = left[placeholder._token]
            placeholder._names = frozenset(sent.names | {name for name in bound if isinstance(name, str)})
    settings = {name: pickle.loads(values) for name, values in late.items() if ambient.is_in_use(name)}
    # Rebuilding an object may draw from a generator, as a Keras model does. That must not show.
    settings |= {name: values | settings.get(name, {}) for name, values in generators.items()}
    return Changes(bound, deleted, patches, extra, settings, notes + reader.failures, code)
