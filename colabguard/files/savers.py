"""Wrap the functions of libraries that write a file without Python's `open`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from colabguard.compat.import_hook import after_import


class Saver(NamedTuple):
    """A function that writes the file which one of its arguments names."""

    module: str
    name: str
    position: int
    keyword: str


# It renames its file by a system call of its own, which a preloaded library does not see either.
BYPASSING_LIBC = [Saver("safetensors._safetensors_rust", "serialize_file", 1, "filename")]
KNOWN = [
    *BYPASSING_LIBC,
    Saver("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    Saver("h5py._hl.files", "make_fid", 0, "name"),
]


@contextlib.contextmanager
def wrapped(savers: Sequence[Saver], prepare: Callable[[str], str]) -> Iterator[None]:
    """Pass each path through `prepare`, also in libraries that are imported meanwhile."""
    by_module = {saver.module: saver for saver in savers}
    with contextlib.ExitStack() as stack:

        def wrap(module: str) -> None:
            stack.enter_context(_wrapped(by_module[module], prepare))

        for module in by_module.keys() & sys.modules.keys():
            wrap(module)
        stack.callback(after_import(by_module.keys() - sys.modules.keys(), wrap).remove)
        yield


@contextlib.contextmanager
def _wrapped(saver: Saver, prepare: Callable[[str], str]) -> Iterator[None]:
    if (real := getattr(sys.modules[saver.module], saver.name, None)) is None:
        yield
        return

    def prepared(path: Any) -> Any:
        if isinstance(path, bytes):
            return os.fsencode(prepare(os.fsdecode(path)))
        return prepare(os.fsdecode(path)) if isinstance(path, str | os.PathLike) else path

    @functools.wraps(real)
    def save(*args: Any, **kwargs: Any) -> Any:
        args = tuple(prepared(arg) if at == saver.position else arg for at, arg in enumerate(args))
        if saver.keyword in kwargs:
            kwargs[saver.keyword] = prepared(kwargs[saver.keyword])
        return real(*args, **kwargs)

    _replace(saver, real, save)
    try:
        yield
    finally:
        _replace(saver, save, real)


def _replace(saver: Saver, old: object, new: object) -> None:
    """Replace the function in each of its library's modules that has imported it."""
    package = saver.module.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(saver.name) is old:
            setattr(module, saver.name, new)
