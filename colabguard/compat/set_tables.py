"""CPython's hash tables for sets, and the secret behind the hashes of strings.

A set's order is that of the slots in its table, which depends on all that was ever added and removed. No
order of insertion gives every such table back, so a copy's members are moved to the original's slots.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import struct
from collections import Counter
from collections.abc import Set
from typing import Any, NamedTuple

_HEAD = struct.Struct("nnnP")  # PySetObject's fill, used, mask and table
_AT_HEAD = object.__basicsize__
_AT_FINGER = _AT_HEAD + struct.calcsize("nnnPn")
_AT_SMALL_TABLE = _AT_HEAD + struct.calcsize("nnnPnn")
_ENTRY = struct.calcsize("Pn")  # a member, and its hash
_REMOVED = -1  # the hash in a slot whose member has been removed. Nothing else has it.
_SECRET_SIZE = 24

_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200

# The number of slots; those in use, and their hashes, as int64; in order, the members that share a hash;
# and the slot at which `pop` goes on.
Layout = tuple[int, bytes, bytes, list[str], int]


class _Table(NamedTuple):
    """A set's table as it was at one moment."""

    head: bytes
    entries: bytes

    @property
    def address(self) -> int:
        return int(_HEAD.unpack(self.head)[3])

    def columns(self) -> tuple[memoryview, memoryview]:
        """Return the address of the member in each slot, and its hash."""
        words = memoryview(self.entries).cast("q")
        return words[::2], words[1::2]


def hash_secret() -> str:
    """Return, in hex, what this process mixes into the hash of every string."""
    return bytes((ctypes.c_char * _SECRET_SIZE).in_dll(ctypes.pythonapi, "_Py_HashSecret")).hex()


def _read(members: Set[Any]) -> _Table:
    live_head = _view(id(members) + _AT_HEAD, _HEAD.size, _WRITABLE)
    while True:
        head = bytes(live_head)
        _, _, mask, address = _HEAD.unpack(head)
        live_entries = _view(address, (mask + 1) * _ENTRY, _WRITABLE)
        entries = bytearray((mask + 1) * _ENTRY)
        if live_head == head:  # with no call between this and the copy, no thread can free the table
            entries[:] = live_entries
            return _Table(head, bytes(entries))


@functools.cache
def _is_as_expected() -> bool:
    """Return whether this Python lays sets out as CPython 3.10 to 3.13 do."""
    sample = {3, 5}
    head = ctypes.string_at(id(sample) + _AT_HEAD, _HEAD.size)
    if _ENTRY != 16 or _HEAD.unpack(head) != (2, 2, 7, id(sample) + _AT_SMALL_TABLE):
        return False
    return list(_read(sample).columns()[1]) == [0, 0, 0, 3, 0, 5, 0, 0]


@functools.cache
def _removed_marker() -> int:
    sample = {0}
    sample.remove(0)
    return _read(sample).columns()[0][0]


def layout_of(members: Set[Any]) -> Layout | None:
    """Return where a set keeps each hash, or None if it has no order to keep."""
    if not _is_as_expected():
        return None
    table = _read(members)
    fill, _, mask, _ = _HEAD.unpack(table.head)
    if fill < 2 and mask < 8:
        return None
    addresses, hashes = table.columns()
    slots = array.array("q", itertools.compress(itertools.count(), addresses))
    in_use = array.array("q", itertools.compress(hashes, addresses))
    ties = list(_sharing_a_hash(members, table).values())
    return len(addresses), slots.tobytes(), in_use.tobytes(), ties, _finger(members).value


def _finger(members: Set[Any]) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(members) + _AT_FINGER)


def _sharing_a_hash(members: Set[Any], table: _Table) -> dict[int, str]:
    """Return the `repr` of each number or tuple that shares its hash, as -1 and -2 do, by its address."""
    addresses, hashes = table.columns()
    counts = Counter(itertools.compress(hashes, addresses))
    if not (shared := {hashed for hashed, count in counts.items() if count > 1} - {_REMOVED}):
        return {}
    tied = {address for address, hashed in zip(addresses, hashes, strict=True) if hashed in shared}
    found = (member for member in list(members) if id(member) in tied and _is_numeric(member))
    return {id(member): repr(member) for member in found}


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if type(value) is tuple else type(value) in (int, float)


def arrange(members: Set[Any], layout: Layout) -> bool:
    """Give a set the order of the one that had this layout.

    Returns False if its members hash otherwise here.
    """
    if not _is_as_expected():
        return False
    size = layout[0]
    slots = memoryview(layout[1]).cast("q")
    hashes = memoryview(layout[2]).cast("q")
    old = _read(members)
    by_hash: dict[int, list[int]] = {}
    for address, hashed in zip(*old.columns(), strict=True):
        if address and hashed != _REMOVED:
            by_hash.setdefault(hashed, []).insert(0, address)
    if ranks := {text: rank for rank, text in enumerate(layout[3])}:
        texts = _sharing_a_hash(members, old)
        for addresses in by_hash.values():
            addresses.sort(key=lambda address: -ranks.get(texts.get(address, ""), 0))
    entries = array.array("q", bytes(size * _ENTRY))
    for slot, hashed in zip(slots, hashes, strict=True):
        if hashed != _REMOVED and not by_hash.get(hashed):
            return False
        entries[2 * slot] = _removed_marker() if hashed == _REMOVED else by_hash[hashed].pop()
        entries[2 * slot + 1] = hashed
    if any(by_hash.values()):
        return False
    _finger(members).value = layout[4]
    return entries.tobytes() == old.entries or _replace(members, old, entries.tobytes(), fill=len(slots))


def _replace(members: Set[Any], old: _Table, entries: bytes, fill: int) -> bool:
    """Swap in a table with the same members, unless a thread has changed the set since it was read."""
    if not (address := _allocate(len(entries))):
        raise MemoryError
    _view(address, len(entries), _WRITABLE)[:] = entries
    head = _HEAD.pack(fill, _HEAD.unpack(old.head)[1], len(entries) // _ENTRY - 1, address)
    live_head = _view(id(members) + _AT_HEAD, _HEAD.size, _WRITABLE)
    live_entries = _view(old.address, len(old.entries), _WRITABLE)
    if live_head == old.head and live_entries == old.entries:  # again, no call lets a thread in
        live_head[:] = head
        if old.address != id(members) + _AT_SMALL_TABLE:
            _free(old.address)
        return True
    _free(address)
    return False
