"""Notebook process: the checkpoints that earlier kernels have left. Which is meant, and which may go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from colabguard.model.checkpoint import Manifest
from colabguard.model.errors import GuardError
from colabguard.model.units import listed
from colabguard.rundir.checkpoints import Checkpoints, Origin, all_checkpoints
from colabguard.rundir.disk import delete, disk_use, mount_advice, unmounted_drive
from colabguard.rundir.runs import this_notebook
from colabguard.supervisor.history.archive import when
from colabguard.supervisor.history.identity import NotebookIdentity, is_same_notebook

_LISTED, _KEPT_FOR_A_NOTEBOOK = 5, 3


@dataclass(frozen=True, eq=False)
class Earlier:
    """The last checkpoint of a kernel that has ended."""

    checkpoints: Checkpoints
    origin: Origin
    manifest: Manifest

    def __str__(self) -> str:
        notebook = os.path.basename(self.origin.name) or f"a notebook in {self.origin.folder}"
        names = listed([f"`{name}`" for name in self.manifest.variables], 6)
        return f"{when(self.manifest.time)}, {notebook}, after cell [{self.manifest.cell}]: {names}"


def earlier_checkpoints(runs_folder: Path) -> list[Earlier]:
    """Those that can be read, newest first."""
    found = []
    for checkpoints in all_checkpoints(runs_folder):
        with contextlib.suppress(ValueError):
            origin = checkpoints.origin()
            if not origin.owner.is_alive() and (manifest := checkpoints.newest()):
                found.append(Earlier(checkpoints, origin, manifest))
    return sorted(found, key=lambda earlier: -earlier.manifest.time)


def candidates(runs_folder: Path, identity: NotebookIdentity) -> tuple[list[Earlier], list[Earlier]]:
    """Those with variables that are this notebook's, and those that may be."""
    found = earlier_checkpoints(runs_folder)
    return identity.sort_origins({earlier: earlier.origin for earlier in found if earlier.manifest.variables})


def to_recover(runs_folder: Path, identity: NotebookIdentity, name: str | None) -> Earlier:
    if mount := unmounted_drive(runs_folder):
        raise GuardError(mount_advice(mount))
    if name:
        return _named(runs_folder, name)
    own, unsure = candidates(runs_folder, identity)
    if own:
        return own[0]
    if others := unsure or [
        earlier for earlier in earlier_checkpoints(runs_folder) if earlier.manifest.variables
    ]:
        doubt = "It is not certain which checkpoint is" if unsure else "No checkpoint is known to be"
        raise GuardError(f"{doubt} this notebook's. Nothing was changed. Name one:{commands_for(others)}")
    raise GuardError(
        f"There is no checkpoint of an earlier kernel in {runs_folder}. They are taken under `%guard all`. "
        "If they were kept on Drive, set `%config ColabGuard.directory` first."
    )


def _named(runs_folder: Path, name: str) -> Earlier:
    part = name.lower()
    found = [
        each
        for each in all_checkpoints(runs_folder)
        if each.name.startswith(part) or each.name.endswith(part)
    ]
    if len(found) != 1 or (part.isdecimal() and len(part) < 4):
        problem = "does not name just one checkpoint" if found else f"is not a checkpoint in {runs_folder}"
        raise GuardError(f"{name!r} {problem}. `%guard runs` lists them.")
    checkpoints = found[0]
    try:
        manifest = checkpoints.newest() or checkpoints.read(max(checkpoints.serials(), default=0))
    except ValueError as error:
        raise GuardError(f"Checkpoint {checkpoints.name} {error}.") from None
    origin = Origin(this_notebook(), "", "an unknown folder", [])
    with contextlib.suppress(ValueError):
        origin = checkpoints.origin()
    return Earlier(checkpoints, origin, manifest)


def commands_for(found: Sequence[Earlier], most: int = _LISTED) -> str:
    return "".join(f"\n  %guard recover {each.checkpoints.name}\n      {each}" for each in found[:most])


def make_room(runs_folder: Path, disk_limit: int) -> list[str]:
    """Delete checkpoints of ended kernels, until they and all snapshots fit.

    Returns what to tell the user.
    """
    found, notes = earlier_checkpoints(runs_folder), []
    for empty in [earlier for earlier in found if not earlier.manifest.variables]:
        delete(empty.checkpoints.folder)
        found.remove(empty)
    newer = {
        earlier: sum(is_same_notebook(earlier.origin, other.origin) for other in found[:at])
        for at, earlier in enumerate(found)
    }
    used = disk_use(runs_folder)
    # A notebook's last one goes only when nothing else is left to go.
    for earlier in sorted(found, key=lambda earlier: (not newer[earlier], earlier.manifest.time)):
        if used > disk_limit or newer[earlier] >= _KEPT_FOR_A_NOTEBOOK:
            used -= disk_use(earlier.checkpoints.folder)
            delete(earlier.checkpoints.folder)
            if not newer[earlier]:
                notes.append(
                    "To keep within ColabGuard.disk_limit, "
                    f"a notebook's only checkpoint was deleted: {earlier}."
                )
    return notes
