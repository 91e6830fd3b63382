"""Child process: what an interrupt does, and the answer to the survey signal."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from colabguard.log import BestEffort
from colabguard.rundir.process_dir import SURVEY_SIGNAL


class Signals:
    """The child's handlers for the signals that the supervisor sends. An interrupt reaches only a cell."""

    def __init__(self, survey: Callable[[], None]) -> None:
        self._survey = survey
        signal.signal(SURVEY_SIGNAL, self._survey_and_wait)

    def ignore_interrupts(self) -> None:
        """Ignore SIGINT from now on.

        Call it for each command: the kernel installs its own handler around every message.
        """
        signal.signal(signal.SIGINT, lambda *_: None)  # not SIG_IGN, which subprocesses would inherit

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield
        finally:
            self.ignore_interrupts()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    def _survey_and_wait(self, number: int, frame: FrameType | None) -> None:
        """Survey the memory, and then wait: the supervisor is about to kill this process."""
        with BestEffort("the survey of memory"):
            self._survey()
        wait_to_be_killed()


def wait_to_be_killed() -> NoReturn:
    while True:
        signal.pause()
