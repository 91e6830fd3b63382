"""Open files cross by being opened again, without truncation, at the same position."""

from __future__ import annotations

import fcntl
import functools
import gc
import io
import os
import stat
import sys
from typing import Any

from colabguard.transfer.adapters.code import lookup
from colabguard.transfer.adapters.instances import STATE, Summary, reduce_by_protocol
from colabguard.transfer.pickling.type_adapter import (
    AdapterTable,
    TypeAdapter,
    Unpicklable,
    object_may_refuse,
)
from colabguard.transfer.pickling.writer import Writer

_STREAMS = ("stdout", "stderr", "stdin")
_COMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression")


class Position(Summary):
    """The position in a file, or None once the file is closed."""

    def read(self, obj: Any) -> Any:
        if obj.closed:
            return None
        if obj.writable():
            obj.flush()
        return obj.tell()

    def apply(self, obj: Any, content: Any) -> None:
        if content is None:
            obj.close()
        elif not obj.closed:
            obj.seek(content)


def _reduce_file(writer: Writer, file: Any) -> Any:
    for name in _STREAMS:
        if file is getattr(sys, f"__{name}__"):  # a file that a stream is only redirected to stays a file
            return lookup, ("sys", name if file is getattr(sys, name) else f"__{name}__")
    if isinstance(file, io.TextIOWrapper):
        if type(file.buffer).__module__.partition(".")[0] in _COMPRESSORS:
            raise Unpicklable("a compressed file")
        with object_may_refuse():
            position = POSITION.read(file)  # raises while a `for` is reading it
        options = file.encoding, file.errors, "" if _keeps_newlines(file) else None, file.line_buffering
        return new_text, (file.buffer, options, position, getattr(file, "mode", None))
    if not isinstance(file, io.FileIO):
        with object_may_refuse():
            return new_buffered, (type(file), file.raw, POSITION.read(file))
    if file.closed:
        return new_raw, (file.name, file.mode, os.devnull, 0, None)
    fd = file.fileno()
    if not stat.S_ISREG(os.fstat(fd).st_mode) and file.name != os.devnull:
        raise Unpicklable("a pipe or a device")
    if file.writable() and file.tell() == os.fstat(fd).st_size:
        writer.files.append(file)
    # Its descriptor still finds a file that was deleted, while the sender lives.
    link = f"/proc/{os.getpid()}/fd/{fd}"
    path = os.readlink(link) if os.path.islink(link) else os.path.abspath(file.name)
    path = path if os.path.exists(path) or writer.direction in ("snapshot", "checkpoint") else link
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    return new_raw, (file.name, file.mode, path, flags, file.tell())


def _keeps_newlines(file: io.TextIOWrapper) -> bool:
    """Return whether the file was opened with `newline=""`.

    The argument is kept only as one of the strings that the file holds.
    """
    return "" in [held for held in gc.get_referents(file) if type(held) is str]


def new_raw(name: Any, mode: str, path: str, flags: int, position: int | None) -> io.FileIO:
    file = io.FileIO(os.open(path, flags), mode)
    file.name = name
    POSITION.apply(file, position)
    return file


def _wrap(cls: Any, inner: Any, position: int | None, *options: Any) -> Any:
    if position is None:  # a wrapper refuses a closed file, so close it afterwards
        twin = io.FileIO(os.devnull, "r+")
        twin.name = getattr(inner, "name", "")
        inner = io.BufferedRandom(twin) if cls is io.TextIOWrapper else twin
    file = cls(inner, *options)
    POSITION.apply(file, position)
    return file


def new_buffered(cls: Any, inner: Any, position: int | None) -> Any:
    return _wrap(cls, inner, position)


def new_text(inner: Any, options: tuple[Any, ...], position: int | None, mode: str | None) -> Any:
    file = _wrap(io.TextIOWrapper, inner, position, *options)
    if mode:
        file.mode = mode
    return file


def _reduce_stream(writer: Writer, stream: Any) -> Any:
    return lookup, ("sys", stream.name)


POSITION = Position()
_FILE = TypeAdapter(_reduce_file, (POSITION,), fragile=True)
_IN_MEMORY = TypeAdapter(functools.partial(reduce_by_protocol, protocol=4), (STATE,))
FILE_ADAPTERS: AdapterTable = {
    **{
        f"_io.{name}": _FILE
        for name in ("TextIOWrapper", "BufferedWriter", "BufferedReader", "BufferedRandom")
    },
    "_io.FileIO": _FILE,
    "_io.StringIO": _IN_MEMORY,
    "_io.BytesIO": _IN_MEMORY,
    "ipykernel.iostream.OutStream": TypeAdapter(_reduce_stream),
    "colabguard.child.kernel.output.Stream": TypeAdapter(_reduce_stream),
}
