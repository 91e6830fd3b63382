"""What a snapshot is: its typed content, how that is stored, and the interface of its two writers."""

from __future__ import annotations

import copy
import types
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from colabguard.code.statements import Statements
from colabguard.model.position import Call, LoopEntry, Route
from colabguard.model.report import Step
from colabguard.rundir import old_formats
from colabguard.transfer.buffers.mailboxes import Meter
from colabguard.transfer.buffers.store import Store
from colabguard.transfer.changes import Changes
from colabguard.transfer.snapshots.anchors import Anchor

PartT = TypeVar("PartT", LoopEntry, Call)

# The attributes of a `LoopEntry` and a `Call` that have other names in a pickle.
_STORED_NAMES = {"header_values": "pins", "random_after": "after_pins", "same_named": "namesakes"}
_FIELD_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


@dataclass(frozen=True)
class ResumePoint:
    """Where the cell was between two passes of its loop, and what else it takes to go on from there."""

    route: Route
    calls: list[Call]
    file: str | None  # that the cell was compiled under
    statements: Statements
    stateless: list[str]  # the variables for which a new value is as good
    modes: dict[str, list[bool]]  # for each model, the flag `training` of each layer
    settings: dict[str, Any]  # of the process, as far as the cell had made them


@dataclass(frozen=True)
class SnapshotState:
    """What a snapshot holds beside the values of variables."""

    step: Step
    step_kind: int  # what the counter took for a step
    local_models: list[str]  # the names made up for those that only a function had
    resume_point: ResumePoint | None
    # "patches" changes objects in place. "groups" binds whole variables anew.
    mode: Literal["patches", "groups"] = "patches"
    replaced: list[str] = field(default_factory=list)  # the members of those groups
    unsaved: list[str] = field(default_factory=list)  # the paths of what in them could not be stored

    def to_stored(self) -> dict[str, Any]:
        """Return the dictionary that is pickled. docs/formats.md lists its keys."""
        stored: dict[str, Any] = {
            "route": None,
            "step": self.step,
            "kind": self.step_kind,
            "locals": self.local_models,
        }
        if point := self.resume_point:
            stored |= {
                "route": [(_renamed(entry, _STORED_NAMES), done) for entry, done in point.route],
                "calls": [_renamed(call, _STORED_NAMES) for call in point.calls],
                "settings": point.settings,
                "file": point.file,
                "statements": point.statements.digests,
                "stateless": point.stateless,
                "modes": point.modes,
            }
        if self.mode == "groups":
            stored |= {"unsaved": self.unsaved, "rebinds": self.replaced}
        return stored

    @classmethod
    def from_stored(cls, pickled: dict[str, Any]) -> SnapshotState:
        """Build the state from the dictionary of a snapshot of any version."""
        stored = old_formats.upgrade_snapshot_state(pickled)
        point = None
        if stored["route"] is not None:
            point = ResumePoint(
                route=[(_renamed(entry, _FIELD_NAMES), done) for entry, done in stored["route"]],
                calls=[_renamed(call, _FIELD_NAMES) for call in stored["calls"]],
                file=stored["file"],
                statements=old_formats.statements_in_snapshot(pickled),
                stateless=stored["stateless"],
                modes=stored["modes"],
                settings=stored["settings"],
            )
        return cls(
            step=stored["step"],
            step_kind=stored["kind"],
            local_models=stored["locals"],
            resume_point=point,
            mode="groups" if "rebinds" in stored else "patches",
            replaced=stored.get("rebinds", []),
            unsaved=stored.get("unsaved", []),
        )


def _renamed(part: PartT, names: dict[str, str]) -> PartT:
    twin = copy.copy(part)
    twin.__dict__ = {names.get(name, name): value for name, value in vars(part).items()}
    return twin


@dataclass
class LoadedSnapshot:
    """A snapshot that has been decoded against the objects of a namespace."""

    changes: Changes
    state: SnapshotState
    lost: list[str]  # the variables that it could not hold
    anchors: list[Anchor]
    anchored: list[Any]  # the object of each anchor
    functions: list[types.FunctionType]  # that it held whole
    undone: set[str] = field(default_factory=set)  # the variables that an `Undo` put back before it

    @property
    def notes(self) -> list[str]:
        return self.changes.notes


class Written(NamedTuple):
    """The fields of a `SnapshotInfo` that only the writer knows."""

    python: str
    names: list[str]
    stored: list[str]
    memory: list[int]
    overwritten: dict[str, list[int]]


class SnapshotWriter(ABC):
    """A writer of the snapshots of one cell. There is one kind for each place where variables live."""

    @abstractmethod
    def write(
        self, folder: Path, store: Store, state: SnapshotState, local_models: dict[str, Any], meter: Meter
    ) -> Written:
        """Save what the cell has changed so far, and these objects, to which no variable leads."""

    @abstractmethod
    def continue_from(self, snapshot: LoadedSnapshot) -> None:
        """Make each later snapshot hold all that this one held.

        The variables may have the work of the run that took it, and after a restart that is gone.
        """

    @abstractmethod
    def expected_seconds(self) -> float:
        """Guess how long a snapshot takes, before the first has been measured."""
