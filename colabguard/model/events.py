"""What the child tells the notebook. Events travel as JSON, in order with the cell's output.

A `WarmUp` is answered by `WarmedUp`. A `RunCell` is answered by `Accepted`, `Running`, `Ended`,
`ResultsWritten` and `Done`, in that order. Any but the last may be missing, and others come between.
"""

from __future__ import annotations

import dataclasses
import json
import typing
from dataclasses import dataclass, field
from typing import Any

from colabguard.model.codec import decode
from colabguard.model.findings import Ending, Finding, Holder, NodeRange, NonFinite, Runtime


@dataclass(frozen=True)
class Preloading:
    """The child is importing this package, which may kill it. None: it has got past that."""

    package: str | None


@dataclass(frozen=True)
class WarmedUp:
    """The child has done what a `WarmUp` asked."""

    runtime: Runtime


@dataclass(frozen=True)
class Accepted:
    """The child has taken on the cell. From here on, the ring and the scoreboard are this run's."""


@dataclass(frozen=True)
class Running:
    """The variables are in place, and the cell's code begins."""

    runtime: Runtime


@dataclass(frozen=True)
class Warned:
    """Something to tell the user now, and again in the report."""

    text: str


@dataclass(frozen=True)
class SecretsSeen:
    """The cell has loaded strings that must not reach a report."""

    values: list[str]


@dataclass(frozen=True)
class WentNonFinite:
    """A weight has stopped being finite."""

    found: NonFinite


@dataclass(frozen=True)
class TracebackHeld:
    """The cell has raised. In a plain cell, the figures that follow would come after its traceback."""


@dataclass(frozen=True)
class NodesTraced:
    """A replay is about to run backward, which it may not survive."""

    ranges: list[NodeRange]


@dataclass(frozen=True)
class Found:
    """A replay's finding. None takes back the one before."""

    finding: Finding | None


@dataclass(frozen=True)
class Surveyed:
    """The answer to the survey signal: the variables that hold the most memory."""

    holders: list[Holder]


@dataclass(frozen=True)
class Ended:
    """The cell's code has ended, in a child that lives to tell."""

    ending: Ending
    runtime: Runtime = field(default_factory=Runtime)
    notes: list[str] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)  # for the front end, such as the page of `name?`


@dataclass(frozen=True)
class ResultsWritten:
    """The cell's changes are in this folder."""

    folder: str
    await_done: bool = False  # the notebook needs the memory that the child is about to free
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Refused:
    """The child will not or cannot go on, for a reason that is written for the user."""

    reason: str
    cannot_cross: bool = False


@dataclass(frozen=True)
class Faulted:
    """colabguard's own code has raised."""

    summary: str
    traceback: str


@dataclass(frozen=True)
class Logged:
    """A record for the log, which the notebook writes."""

    text: str


@dataclass(frozen=True)
class Done:
    """The child is ready for another command. Without `Accepted`, its imports were out of date."""


Event = (
    Preloading | WarmedUp | Accepted | Running | Warned | SecretsSeen | WentNonFinite | TracebackHeld
    | NodesTraced | Found | Surveyed | Ended | ResultsWritten | Refused | Faulted | Logged | Done
)  # fmt: skip
_BY_NAME: dict[str, type[Event]] = {cls.__name__: cls for cls in typing.get_args(Event)}


def encode_event(event: Event) -> bytes:
    return json.dumps([type(event).__name__, dataclasses.asdict(event)]).encode()


def decode_event(data: bytes) -> Event:
    name, fields = json.loads(data)
    return decode(_BY_NAME[name], fields)
