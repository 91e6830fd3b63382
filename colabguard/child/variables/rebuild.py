"""Child process: of all that rerun cells do, keep only what a checkpoint could not hold."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import gc
import os
import traceback
from collections.abc import Callable
from typing import Any

from colabguard.child.variables.background import users_threads
from colabguard.child.variables.first_values import FirstValues
from colabguard.files.recording import Recording
from colabguard.log import BestEffort, OptionalFeature
from colabguard.model.commands import REBUILD_HOOK, Rebuilding
from colabguard.model.errors import GuardError
from colabguard.model.events import Event, Informed, Warned
from colabguard.model.units import listed
from colabguard.rundir.checkpoints import Checkpoints
from colabguard.transfer import process_settings
from colabguard.transfer.buffers.store import Digests
from colabguard.transfer.checkpoint.loading import GroupLoader
from colabguard.transfer.checkpoint.pickles import token_of
from colabguard.transfer.checkpoint.saving import Checkpointer
from colabguard.transfer.checkpoint.tracking import Tracked
from colabguard.transfer.graph import locations, paths
from colabguard.transfer.graph.live_parts import LiveParts
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.components import Link
from colabguard.transfer.pickling.placeholder import Placeholder, live_placeholders

_SETTINGS = (*process_settings.EARLY, *process_settings.GENERATORS)


class Rebuild:
    """A run of cells that belong together. They may bind `model` anew or train it, and neither must show."""

    def __init__(
        self,
        namespace: Namespace,
        checkpointer: Checkpointer,
        checkpoints: Checkpoints,
        order: Rebuilding,
        send: Callable[[Event], None],
    ) -> None:
        """Record the present state, and plan the cells' inputs.

        Raise GuardError if a cell cannot have the values that it first read, or a thread is at work.
        """
        if threads := users_threads():
            raise GuardError(
                f"A rebuild takes back all that changes while it runs, so also the work of "
                f"{listed(threads)}. Nothing was run. Try again once that has ended."
            )
        self._namespace = namespace
        self._checkpointer = checkpointer
        self._checkpoints = checkpoints
        self._tracker = checkpointer.tracker
        self._order = order
        self._send = send
        self._before = self._tracker.entries()
        self._settings = process_settings.capture(_SETTINGS)
        self._missing = {token: lost for token, lost in checkpointer.lost.items() if token in order.tokens}
        self._tied = {name for lost in self._missing.values() for name in lost.variables}
        tokens = {id(held): held._token for held in live_placeholders() if held._token in self._missing}
        routes = paths.find_links(namespace, namespace.variables(), tokens.keys())
        self._routes = {str(tokens[key]): links for key, links in routes.items()}
        holders = {links[0][1] for links in routes.values() if links[0]}
        self._first = FirstValues(namespace, checkpointer, checkpoints, order.cells, self._tied | holders)
        self._recording: Recording | None = None

    def begin(self) -> None:
        vars(builtins)[REBUILD_HOOK] = self._before_cell
        self._recording = Recording()
        self._recording.include_open_files()

    def _before_cell(self, index: int) -> None:
        self._send(Informed(self._order.titles[index]))
        if earlier := self._first.bind(index):
            names = listed([f"`{name}`" for name in earlier])
            self._send(Informed(f"It gets {names} as it first read that, not as it is now."))

    def finish(self, error: BaseException | None, *, has_run: bool = True) -> None:
        """Take back all that the cells did, but for what they were to make. After an error, that too."""
        if self._recording is None:
            return
        del vars(builtins)[REBUILD_HOOK]
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # they may hold files open
        held = self._recording.rewritten_and_held() if has_run and error is None else []
        succeeded = has_run and error is None and not held
        try:
            notes = self._take_back_variables(succeeded)
            gc.collect()  # what is dropped may write as it closes
        finally:
            failed = self._recording.undo(keeps_new=succeeded)
        if held:
            notes.append(
                f"That would rewrite {_file_names(held)} and keep it open, so it was taken back. "
                "Open the file yourself."
            )
        if failed:
            notes.append(f"{_file_names(failed)} could not be put back.")
        for note in notes:
            self._send(Warned(note))

    def _take_back_variables(self, succeeded: bool) -> list[str]:
        """Put back the variables and the settings, and return what to tell the user."""
        found = {token: self._follow(links) for token, links in self._routes.items()} if succeeded else {}
        made = {token: value for token, value in found.items() if value is not None}
        tied = self._tied if succeeded else set()
        notes = process_settings.apply(self._settings, process_settings.EARLY, whole=True)
        for name in self._namespace.variables().keys() - self._before.keys() - tied:
            del self._namespace.globals[name]
        for name, (location, value) in self._before.items():
            if name not in tied and (location == name or locations.address_of(location)):
                locations.write(self._namespace, location, value)
        notes += self._take_back_changes_in_place(made, tied)
        self._pass_on_makers(made, tied)
        self._tracker.suspect_all()
        return notes + process_settings.apply(self._settings, process_settings.GENERATORS, whole=True)

    def _take_back_changes_in_place(self, made: dict[str, object], tied: set[str]) -> list[str]:
        """Load again what the cells changed, and what has a placeholder for something that they made."""
        entries = self._tracker.entries()
        suspects = self._tracker.suspects()
        digests = Digests()
        notes = []
        for group in set(self._tracker.groups.values()):
            if group.is_pool or not tied.isdisjoint(group.names):
                continue
            awaits = any(lost.token in made for part in group.stored for lost in part.lost)
            if not awaits and (group not in suspects or self._tracker.as_it_was(group, entries, digests)):
                continue
            if group.left_out:
                notes.append(f"`{group.names[0]}` is in no checkpoint, so what the cells did to it stays.")
            else:
                with OptionalFeature(f"What the cells did to `{group.names[0]}` could not be taken back"):
                    self._load_again(group, made)
        return notes

    def _pass_on_makers(self, made: dict[str, object], tied: set[str]) -> None:
        """Record which cells made the rebuilt objects, so that they make them again after another death."""
        checkpointer = self._checkpointer
        for token, obj in made.items():
            lost = dataclasses.replace(self._missing[token], token=token_of(obj), is_missing=False)
            checkpointer.lost[lost.token] = lost
        for lost in self._missing.values():
            self._tracker.set_made_in(tied.intersection(lost.variables), lost.made_in)
        if checkpointer.newest:
            checkpointer.inputs.carry_over(checkpointer.newest)

    def _load_again(self, group: Tracked, made: dict[str, object]) -> None:
        live = LiveParts(self._namespace, group.names)
        live.keep_finalizers()
        self._namespace.kept = made | {token_of(obj): obj for obj in live.unsaved().values()}
        try:
            GroupLoader(self._namespace, self._checkpoints).load(group.stored[0])
        finally:
            self._namespace.kept = {}

    def _follow(self, links: list[Link | None]) -> Any:
        """Follow the links to where a placeholder was. Return the real object that is there now, or None."""
        with BestEffort("finding a rebuilt object"):
            (_, name), *rest = filter(None, links)
            found = functools.reduce(paths.follow, rest, self._namespace.globals[name])
            return None if None in links or type(found) is Placeholder else found
        return None


def _file_names(files: list[str]) -> str:
    return listed([f"`{os.path.relpath(path)}`" for path in files])
