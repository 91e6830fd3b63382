"""Child process: a running loop, and the interface of all that follows a cell's steps."""

from __future__ import annotations

from dataclasses import dataclass

from colabguard.child.instrument import LoopSite
from colabguard.model.position import LoopEntry


@dataclass(slots=True, eq=False)
class Loop:
    """One of the cell's loops, while it runs."""

    site: LoopSite
    entry: LoopEntry | None  # None: it cannot be re-entered
    done: int = 0  # passes
    watched: bool = False  # the end of each pass matters to the count of steps
    begun: bool = False  # a `while` has tested its condition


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
