"""The one logger, and the two ways in which colabguard goes on after an error of its own.

`BestEffort` is for work whose failure costs the user nothing, and `OptionalFeature` for work whose
failure they must hear of. Both log the traceback. `ColabGuard.log_file` turns the log on.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from colabguard.model.errors import describe

log = logging.getLogger("colabguard")
log.propagate = False  # a guarded cell must not add to the user's own logging
log.addHandler(logging.NullHandler())
log.setLevel(logging.CRITICAL)

_FORMAT = logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s")
_untold: dict[str, str] = {}  # what was lost -> the whole note
_MOST_UNTOLD = 10


class _Forward(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self.write = write

    def emit(self, record: logging.LogRecord) -> None:
        self.write(_FORMAT.format(record))


def log_to(write: Callable[[str], None] | None) -> None:
    """Give each record to `write`, as text. None turns the log off."""
    log.handlers = [_Forward(write) if write else logging.NullHandler()]
    log.setLevel(logging.DEBUG if write else logging.CRITICAL)


def pass_on(text: str) -> None:
    """Write a record that the child has formatted."""
    for handler in log.handlers:
        if isinstance(handler, _Forward):
            handler.write(text)


def is_logging() -> bool:
    return log.level == logging.DEBUG


def note_fault(lost: str, error: BaseException) -> None:
    """Log an error of ours, and queue a note on what it has cost the user.

    The note is shown under the running or the next guarded cell.
    """
    log.error("%s", lost, exc_info=error)
    if len(_untold) < _MOST_UNTOLD:
        _untold.setdefault(lost, f"{lost} ({describe(error)}). This may be a fault of colabguard.")


def take_fault_notes() -> list[str]:
    """Remove and return the notes that this process has yet to show the user."""
    return [_untold.pop(lost) for lost in list(_untold)]


@dataclass
class BestEffort:
    """A block whose error is logged, and otherwise ignored."""

    what: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        log.debug("%s failed", self.what, exc_info=error)
        return True


@dataclass
class OptionalFeature:
    """A block whose error turns one feature off. The user is told what is `lost`."""

    lost: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        note_fault(self.lost, error)
        return True
