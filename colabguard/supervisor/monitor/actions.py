"""What the monitor decides. supervisor/supervision.py carries these out, in order."""

from __future__ import annotations

from dataclasses import dataclass

from colabguard.model.evidence import Stall, Stop


@dataclass(frozen=True)
class Inspect:
    """Freeze the child and its subprocesses, and read their stacks."""

    stall: Stall
    closely: bool  # also find out whether they move, and where they wait


@dataclass(frozen=True)
class Interrupt:
    """Send SIGINT to the child and its subprocesses."""


@dataclass(frozen=True)
class Thaw:
    """Let frozen processes go on."""


@dataclass(frozen=True)
class Spare:
    """Show the user what the child is still computing, from the last `Inspect`. Its cell goes on."""


@dataclass(frozen=True)
class LastSnapshot:
    """Have the child take a snapshot at the end of its step. Its cell does not go on afterwards."""

    patience: float  # seconds for that step to end
    most_memory: int | None  # at which to give up


@dataclass(frozen=True)
class Survey:
    """Have the child name the variables that hold its memory. Its cell does not go on afterwards."""


@dataclass(frozen=True)
class Kill:
    """End the child."""

    reason: Stop


Action = Inspect | Interrupt | Thaw | Spare | LastSnapshot | Survey | Kill
