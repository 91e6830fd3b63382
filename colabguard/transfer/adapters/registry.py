"""Find the adapter for a type: a library's for its nearest base class that has one, else a generic one."""

from __future__ import annotations

import io
from typing import Any

from colabguard.code.origins import qualified_name
from colabguard.log import log
from colabguard.transfer.adapters.code import CODE_ADAPTERS
from colabguard.transfer.adapters.instances import generic
from colabguard.transfer.adapters.memory import REGION
from colabguard.transfer.buffers.regions import Region
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.pickling.type_adapter import AdapterTable, TypeAdapter, type_support
from colabguard.transfer.pickling.writer import DUMP_ERRORS, Writer, reduce_placeholder

_OWN: AdapterTable = {
    **CODE_ADAPTERS,
    qualified_name(Region): REGION,
    qualified_name(Placeholder): TypeAdapter(reduce_placeholder),
}


class AdapterCache(dict[type, TypeAdapter]):
    """The adapters of one transfer. It lives no longer, because a notebook's classes change."""

    def __missing__(self, cls: type) -> TypeAdapter:
        tables = [_OWN, *(support.by_type for support in type_support())]
        names = map(qualified_name, cls.__mro__)
        entries = (table[name] for name in names for table in tables if name in table)
        adapters = (entry(cls) if callable(entry) else entry for entry in entries)
        found = next(filter(None, adapters), None) or generic(cls)
        self[cls] = found
        return found


class Nowhere(io.RawIOBase):
    """A file that keeps nothing."""

    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def trial(namespace: Namespace, value: object) -> Writer | None:
    """Pickle a value to nowhere, and return the writer, which shows what in the value is blocked.

    Returns None if the value cannot be pickled at all.
    """
    writer = Writer(Nowhere(), namespace, "trial", AdapterCache())  # type: ignore[arg-type]
    try:
        writer.dump(value)
    except DUMP_ERRORS:
        log.debug("a trial pickle failed", exc_info=True)
        return None
    return writer


def crosses(namespace: Namespace, value: object) -> bool:
    """Return whether all of a value can cross, with no placeholder in it."""
    if type(value) in (str, int, float, bool, type(None)):
        return True
    writer = trial(namespace, value)
    return writer is not None and not writer.blocked


def is_left_out_of_snapshots(namespace: Namespace, value: object) -> bool:
    """Return whether snapshots leave out the object itself, whatever it holds."""
    writer = Writer(Nowhere(), namespace, "snapshot", AdapterCache())  # type: ignore[arg-type]
    writer.reducer_override(value)
    return bool(writer.blocked) or any(value is kept for kept in namespace.kept.values())
