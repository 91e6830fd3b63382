"""Notebook process: wait for the child or for a slow disk, without losing or delaying an interrupt."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE = 5.0
_PATIENCE_DURING_A_STALL = 0.25
_overdue: set[futures.Future[Any]] = set()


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


def in_background(work: Callable[[], T]) -> futures.Future[T]:
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor's thread, which the kernel would wait for when it exits.
    threading.Thread(target=run, name="colabguard disk", daemon=True).start()
    return outcome


def unless_stalled(work: Callable[[], T], if_late: Callable[[T], object] | None = None) -> T:
    """Return the result of `work`. Raises TimeoutError, which is an OSError, if it does not come soon.

    A result that comes after that goes to `if_late`.
    """
    outcome = in_background(work)
    if not futures.wait([outcome], _PATIENCE_DURING_A_STALL if _overdue else _PATIENCE).done:
        _overdue.add(outcome)
        outcome.add_done_callback(_overdue.discard)
        if if_late:
            outcome.add_done_callback(lambda done: done.exception() or if_late(done.result()))
        raise TimeoutError("the disk does not answer")
    return outcome.result()
