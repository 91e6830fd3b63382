"""Child process: a running loop, and the interface of all that follows a cell's steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from colabguard.child.program.sites import LoopSite
from colabguard.model.position import LoopEntry


@dataclass(slots=True, eq=False)
class Loop:
    """One of the user's loops, while it runs."""

    site: LoopSite
    entry: LoopEntry | None  # None: it cannot be re-entered
    done: int = 0  # passes
    watched: bool = False  # the end of each pass matters to the count of steps
    begun: bool = False  # a `while` has tested its condition
    frame: int = 0  # the id of its function's, or 0 in the cell
    obstacle: str = ""  # the iterator that keeps it from having an entry
    sources: list[Any] = field(default_factory=list)  # what its header draws from
    pins_before: dict[str, int] = field(default_factory=dict)  # how many there were as each part began


class LibraryLoop(ABC):
    """One run of a library's own training loop, such as a call of `Trainer.train`."""

    caller: FrameType  # set while it runs

    def __init__(self, name: str, owner: Any) -> None:
        """`name` is that of its `LoopSupport`, and `owner` the object whose method the user has called."""
        self.name, self.owner = name, owner
        self.obstacle = ""  # why it cannot be resumed

    @abstractmethod
    def counters(self) -> dict[str, float]:
        """What the library itself calls the step that is ending."""

    @abstractmethod
    def saved(self) -> dict[str, Any]:
        """Between two steps: what resuming needs beside the state of `owner`."""


class StepObserver:
    """Something that follows a cell's steps. Each method runs inside the cell, on the thread that steps."""

    def before_computing(self) -> None:
        """A forward or a backward pass of the first steps is about to begin."""

    def after_step(self) -> None:
        """A step has ended healthy."""

    def after_pass(self) -> None:
        """A pass of a loop that holds steps has ended. Only here can the cell be resumed."""

    def after_resuming(self) -> None:
        """The cell has got back to where its snapshot was taken."""
