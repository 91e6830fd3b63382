"""What the notebook asks of the child, and what the child answers. Both travel as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from colabguard.model.options import Options
from colabguard.model.report import Frame, Op

TIMED = "<timed exec>"  # the file name that %%time compiles under


@dataclass(frozen=True)
class Source:
    """The text behind a file name that exists only in the notebook's `linecache`."""

    text: str
    cell: int | None = None
    offset: int = 0  # lines that the editor shows above the text


@dataclass(frozen=True)
class Cell:
    """`python` is what runs. `program` is the Python inside any `%%time` around it."""

    filename: str
    number: int
    python: str
    program: str

    @property
    def program_file(self) -> str:
        return self.filename if self.program == self.python else TIMED


Arrival = Literal["batch", "forward", "gradient", "update"]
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


@dataclass(frozen=True)
class Request:
    cell: Cell
    options: Options
    inputs: str
    changes: str | None = None  # None: the results are not wanted
    overflow: str | None = None  # where they go if the disk is full
    snapshots: str | None = None
    resume: str | None = None
    replay: Replay | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    stamps: dict[str, int] = field(default_factory=dict)
    live_tokens: list[str] = field(default_factory=list)
    allow_stdin: bool = False


@dataclass(frozen=True)
class Raised:
    """The exception that ended a cell."""

    name: str
    module: str
    message: str
    traceback: list[str]
    stack: list[Frame] = field(default_factory=list)
    running: list[Op] = field(default_factory=list)
    chain: list[str] = field(default_factory=list)  # the exceptions that led to it
    culprit: str | None = None  # the value at fault: "y[11] is 5, but ..."

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


@dataclass(frozen=True)
class NonFinite:
    """The first parameter or buffer that stopped being finite."""

    tensor: str
    value: str
    arrived: Arrival
    step: str
    good_steps: int
    stack: list[Frame] = field(default_factory=list)

    def __str__(self) -> str:
        variables = f" ({self.step})" if self.step else ""
        return f"`{self.tensor}` became {self.value} in step {self.good_steps}{variables}"


@dataclass(frozen=True)
class Finding:
    """Something that a replay established."""

    text: str
    origin: Frame | None = None
    cause: str | None = None
    culprit: str | None = None


@dataclass(frozen=True)
class Ending:
    """How the cell's code ended, in a child that lived to tell."""

    raised: Raised | None = None
    device_error: str | None = None
