"""Notebook process: count interrupts instead of raising them."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def handled_by(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # where no interrupt arrives
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class Interrupts:
    """A count of the interrupts that came while they were held."""

    def __init__(self) -> None:
        self.count = 0

    def note(self, *_: object) -> None:
        self.count += 1

    def held(self) -> contextlib.AbstractContextManager[None]:
        return handled_by(self.note)
