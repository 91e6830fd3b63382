"""What the notebook asks of the child.

A command travels as the JSON of a Jupyter message. Its first buffer has the settings that imports depend on.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from colabguard.model.cell import Cell, Source
from colabguard.model.options import Options
from colabguard.model.report import Frame

Goal = Literal["nonfinite", "nodes", "cpu", "capture"]


@dataclass(frozen=True)
class Replay:
    """Run again up to `step`, then look closely in the way that `goal` names."""

    step: int
    goal: Goal
    own_snapshot: bool = False  # `resume` names a snapshot of the run that is replayed
    folder: str = ""  # where "capture" puts the inputs that it saves
    at: list[Frame] = field(default_factory=list)  # the lines whose calls it saves, as in the report
    backward: bool = False
    nonfinite: bool = False
    watched: str = ""  # an expression for the tensors that must stay finite
    secrets: list[str] = field(default_factory=list)


NOT_FINITE = "not finite"  # the message of the assertion in a script that "capture" writes


@dataclass(frozen=True)
class WarmUp:
    """Import what the next cell is likely to need."""

    MESSAGE_TYPE: ClassVar[str] = "colabguard_warm"

    imports: list[str]
    blocking: bool | None
    unloadable: dict[str, str]  # packages whose import has killed a child, and how that child ended
    logs: bool = False


@dataclass(frozen=True)
class Copies:
    """Where the copies of a cell's variables are, and where its changes to them go."""

    inputs: str
    changes: str
    overflow: str  # where the changes go if the disk is full
    live_tokens: list[str] = field(default_factory=list)  # of the placeholders that the notebook still has


@dataclass(frozen=True)
class RunCell:
    """Run one cell. A second buffer has what the child must know before it takes in the variables."""

    MESSAGE_TYPE: ClassVar[str] = "colabguard_run"

    cell: Cell
    options: Options
    variables: Copies
    snapshots: str | None = None  # the folder to write them to
    resume: str | None = None  # the snapshot to start from
    replay: Replay | None = None  # if set, the results are not wanted
    sources: dict[str, Source] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    module_versions: dict[str, int] = field(default_factory=dict)  # of the user's files, in the notebook
    allow_stdin: bool = False
    logs: bool = False


Command = WarmUp | RunCell
