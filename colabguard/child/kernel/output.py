"""Child process: streams that hold nothing back, so a crash loses nothing that was printed."""

from __future__ import annotations

import contextlib
import ctypes
import io
import sys
import threading
from collections.abc import Iterator

from colabguard.rundir.channel import STDOUT, Sender


class Stream(io.TextIOBase):
    """The child's `sys.stdout` or `sys.stderr`, which writes straight to the channel."""

    encoding = "UTF-8"
    muted: int | None = None  # the id of a thread

    def __init__(self, name: str, kind: int, sender: Sender) -> None:
        self.name = name
        self._kind = kind
        self._send = sender.text

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text)}")
        if text and not (Stream.muted and Stream.muted == threading.get_ident()):
            self._send(self._kind, text.encode(errors="backslashreplace"))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._kind == STDOUT else 2

    def close(self) -> None:
        """Stay open, as the child serves later cells too."""

    def set_parent(self, parent: object) -> None:
        """Do nothing, as the notebook decides which cell the output belongs to."""


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop this thread's output during our own work. Other threads go on printing.

    What a module prints on import has been seen once.
    """
    before = Stream.muted
    Stream.muted = threading.get_ident()
    try:
        yield
    finally:
        Stream.muted = before


def unbuffer_c_streams() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(write_through=True)
    libc = ctypes.CDLL(None)
    with contextlib.suppress(ValueError):
        unbuffered = 2
        libc.setvbuf(
            ctypes.c_void_p.in_dll(libc, "stdout" if sys.platform == "linux" else "__stdoutp"),
            None,
            unbuffered,
            0,
        )


def say(text: str) -> None:
    """Tell the user something at once: they may want to stop."""
    print(f"colabguard: {text}", file=sys.stderr)
