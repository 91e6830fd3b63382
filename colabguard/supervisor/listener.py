"""Notebook process: how the supervisor tells of a run while it goes on."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from colabguard.model.events import Event, InputRequest, Message
from colabguard.model.evidence import Progress
from colabguard.model.report import Phase
from colabguard.transfer.buffers.mailboxes import Meter

Answer = Callable[[object], None]  # gives the child a reply on its stdin


class Listener:
    """Where a run is shown. This one shows nothing."""

    def text(self, stream: str, text: str) -> None: ...
    def message(self, message: Message) -> None: ...
    def event(self, event: Event) -> None: ...
    def warning(self, text: str) -> None: ...
    def progress(self, progress: Progress) -> None: ...

    def tick(self, answer: Answer) -> None:
        """Do periodic work, without waiting. This is called many times a second."""

    def ask(self, request: InputRequest) -> str:
        return "\x04"  # ipykernel raises EOFError for it


class WarningsOnly(Listener):
    """A listener for work between cells."""

    def warning(self, text: str) -> None:
        print(f"colabguard: {text}", file=sys.stderr)


class ProgressOnly(WarningsOnly):
    """A listener for work that has no output worth showing, such as a replay."""

    def __init__(self, show: Callable[[Progress], None]) -> None:
        self._show = show

    def progress(self, progress: Progress) -> None:
        self._show(progress)


@contextlib.contextmanager
def in_transit(listener: Listener, phase: Phase) -> Iterator[Meter]:
    meter = Meter()
    done = threading.Event()
    began = time.monotonic()

    def report() -> None:
        while not done.wait(0.5):
            listener.progress(
                Progress(time.monotonic() - began, phase, moved=meter.moved, to_move=meter.total)
            )

    thread = threading.Thread(target=report, name="colabguard progress", daemon=True)
    try:
        thread.start()  # it waits for the thread, so an interrupt can land in it
        yield meter
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
