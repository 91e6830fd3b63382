"""Notebook process: show progress while this process is itself busy with a transfer."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from colabguard.model.evidence import Progress
from colabguard.model.report import Phase
from colabguard.supervisor.listener import Listener
from colabguard.transfer.buffers.mailboxes import Meter


@contextlib.contextmanager
def in_transit(listener: Listener, phase: Phase) -> Iterator[Meter]:
    meter, done, began = Meter(), threading.Event(), time.monotonic()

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
