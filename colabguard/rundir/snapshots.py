"""The snapshots of one run. Each is a folder that gets its name only once it is complete."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from colabguard.model.report import Step
from colabguard.model.secret import Places
from colabguard.rundir.disk import delete, listing, read_document, write_document

SNAPSHOT_VERSION = 5  # earlier ones are read as they are, through rundir/old_formats.py
STORE = "store"
_INFO = "snapshot.json"


@dataclass(frozen=True)
class Sequel:
    """What a run did just after a snapshot, for a resumed run to compare itself with."""

    batches: list[list[str]] = field(default_factory=list)  # of each: the key of its loop, and a hash
    losses: dict[str, float] = field(default_factory=dict)  # by the number of the step


@dataclass(frozen=True)
class SnapshotInfo:
    """The content of snapshot.json, which is read without unpickling anything."""

    step: Step
    resumable: bool
    python: str  # the version whose bytecode it holds, if it holds any
    names: list[str] = field(default_factory=list)
    stored: list[str] = field(default_factory=list)  # files in the run's store
    memory: list[int] = field(default_factory=list)  # numbers of the storages and arrays in it
    overwritten: dict[str, list[int]] = field(default_factory=dict)  # the same for other components, by name
    checksums: dict[str, str] = field(default_factory=dict)
    next_item: dict[str, str] = field(default_factory=dict)  # up to version 3, in place of `sequel`
    sequel: Sequel = field(default_factory=Sequel)
    obstacle: str = ""  # why it cannot be resumed
    changed_later: dict[str, str] = field(default_factory=dict)  # by a cell that raised: a hash from before
    patches: dict[str, str] = field(default_factory=dict)  # where each replaced method was defined
    secrets: Places = field(default_factory=dict)
    version: int = SNAPSHOT_VERSION


@dataclass(frozen=True)
class Snapshot:
    """A complete snapshot on disk."""

    folder: Path
    info: SnapshotInfo

    def is_intact(self) -> bool:
        try:
            return checksums_of(self.folder) == self.info.checksums
        except OSError:
            return False


def checksums_of(folder: Path) -> dict[str, str]:
    found = {}
    for path in sorted(folder.iterdir()):
        if path.name != _INFO and not path.name.startswith("."):
            state = xxhash.xxh3_128()
            with path.open("rb") as file:
                while data := file.read(1 << 22):
                    state.update(data)
            found[path.name] = state.hexdigest()
    return found


def commit(partial: Path, serial: int, info: SnapshotInfo) -> Snapshot:
    info = dataclasses.replace(info, checksums=checksums_of(partial))
    write_document(partial / _INFO, dataclasses.asdict(info))
    return Snapshot(partial.rename(partial.with_name(f"{serial:08d}")), info)


def amend(snapshot: Snapshot, **fields: object) -> None:
    write_document(snapshot.folder / _INFO, dataclasses.asdict(snapshot.info) | fields)


def read_info(folder: Path) -> SnapshotInfo:
    return read_document(folder / _INFO, SnapshotInfo, SNAPSHOT_VERSION)


def read_snapshots(folder: Path) -> tuple[list[Snapshot], list[str]]:
    """The readable snapshots, newest first, and what is wrong with the others."""
    found, problems = [], []
    for path in sorted(listing(folder, "[0-9]*"), reverse=True):
        try:
            found.append(Snapshot(path, read_info(path)))
        except ValueError as error:
            problems.append(f"snapshot {path.name} {error}")
    return found, problems


def keep_only(folder: Path, keep: list[Snapshot]) -> None:
    """Also clears away what a killed writer left."""
    stored = {name for snapshot in keep for name in snapshot.info.stored}
    for path in listing(folder):
        if path.name != STORE and all(path != snapshot.folder for snapshot in keep):
            delete(path)
    for path in listing(folder / STORE):
        if path.name not in stored:
            delete(path)
