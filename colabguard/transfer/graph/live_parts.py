"""The parts of live objects that a copy cannot stand for: finalizers, and what a snapshot does not hold."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

from colabguard.log import OptionalFeature
from colabguard.model.errors import GuardError
from colabguard.model.units import listed
from colabguard.transfer.adapters.code import new_class
from colabguard.transfer.adapters.registry import AdapterCache, Nowhere
from colabguard.transfer.buffers.mailboxes import LARGE
from colabguard.transfer.buffers.regions import Region
from colabguard.transfer.buffers.store import Digests
from colabguard.transfer.graph import paths
from colabguard.transfer.namespace import Namespace, bulk_work
from colabguard.transfer.pickling.placeholder import Placeholder, kind_of
from colabguard.transfer.pickling.writer import Writer

_never_dropped: list[Any] = []


def has_finalizer(cls: type) -> bool:
    return isinstance(getattr(cls, "__del__", None), types.FunctionType)


def disarm(objects: Iterable[object]) -> None:
    """Keep the `__del__` of these objects from running."""
    harmless: dict[type, type] = {}
    for obj in objects:
        cls = type(obj)
        with OptionalFeature(f"The `__del__` of {kind_of(obj)} may run in both processes"):
            if cls not in harmless:
                body = {"__del__": lambda self: None, "__slots__": (), "__module__": cls.__module__}
                harmless[cls] = new_class(type(cls), cls.__name__, (cls,), body)
            object.__setattr__(obj, "__class__", harmless[cls])


def form_of(region: Region) -> str:
    """Return a description of how a region's bytes are read.

    Equal bytes are the same buffer only if they are read in the same way.
    """
    owner = region.owner
    layout = (getattr(owner, name, None) for name in ("shape", "dtype"))
    return repr((type(owner).__name__, region.size, region.device, *layout))


class LiveParts:
    """The buffers of some variables, by their content, and what in them cannot be pickled, by its path."""

    def __init__(self, namespace: Namespace, names: Iterable[str]) -> None:
        self._namespace = namespace
        self._digests = Digests()
        self._roots = {name: namespace.globals[name] for name in names if name in namespace.globals}
        self._writer = Writer(Nowhere(), namespace, "checkpoint", AdapterCache())  # type: ignore[arg-type]
        with bulk_work():
            self._writer.dump(self._roots)
        self._regions = [region for region in self._writer.outbox.regions if region.size >= LARGE]

    def take_buffer(self, form: str, key: str) -> Any:
        """Return the owner of a buffer with this form and content. Raises GuardError if there is none.

        Each is given once: two buffers of zeros must stay two.
        """
        for region in self._regions:
            if form_of(region) == form and self._digests(region) == key:
                self._regions.remove(region)
                return region.owner
        names = listed([f"`{name}`" for name in self._roots]) or "its variables"
        raise GuardError(
            "The snapshot needs data that its cell had only read, such as frozen weights, "
            f"and {names} no longer "
            "hold the same. Run the cells that make them again, with the same seed, or `%guard rebuild`."
        )

    def at(self, path: str) -> Any:
        """Return the unpicklable object at this path, or a placeholder if nothing is there."""
        return self._by_path.get(path, Placeholder(f"`{path}`"))

    @functools.cached_property
    def _by_path(self) -> dict[str, Any]:
        blocked = self._writer.blocked
        return {
            path: blocked[key][0]
            for key, path in paths.find(self._namespace, self._roots, blocked.keys()).items()
        }

    def unsaved(self) -> dict[int, object]:
        """Return the objects that cannot be pickled, by id."""
        return {key: obj for key, (obj, _) in self._writer.blocked.items()}

    def keep_finalizers(self) -> None:
        """Keep the objects that have finalizers alive for good.

        Call it before copies displace the variables: nothing may close or delete what the copies use.
        """
        objects = self._writer.numbered()
        duties = filter(None, (obj.peek() for obj in objects if type(obj) is weakref.finalize))
        _never_dropped.extend(
            [*(obj for obj in objects if has_finalizer(type(obj))), *(duty[0] for duty in duties)]
        )
