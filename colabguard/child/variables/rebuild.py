"""Child process: of all that rerun cells do to the variables, keep only what a checkpoint could not hold."""

from __future__ import annotations

import functools
from typing import Any

from colabguard.log import BestEffort, OptionalFeature
from colabguard.rundir.checkpoints import Checkpoints
from colabguard.transfer import process_settings
from colabguard.transfer.buffers.store import Digests
from colabguard.transfer.checkpoint.loading import GroupLoader
from colabguard.transfer.checkpoint.pickles import token_of
from colabguard.transfer.checkpoint.saving import Checkpointer
from colabguard.transfer.checkpoint.tracking import Tracked
from colabguard.transfer.graph import paths
from colabguard.transfer.graph.live_parts import LiveParts
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.components import Link
from colabguard.transfer.pickling.placeholder import Placeholder, live_placeholders


class Rebuild:
    """Made before the cells are run again. They may bind `model` anew, or train it, and neither must show."""

    def __init__(self, namespace: Namespace, checkpointer: Checkpointer, checkpoints: Checkpoints) -> None:
        self._namespace, self._tracker, self._checkpoints = namespace, checkpointer.tracker, checkpoints
        self._before, self._generators = (
            namespace.variables(),
            process_settings.capture(process_settings.GENERATORS),
        )
        missing = {token: lost for token, lost in checkpointer.lost.items() if lost.is_missing}
        self._tied = {name for lost in missing.values() for name in lost.variables}
        tokens = {id(held): held._token for held in live_placeholders() if held._token in missing}
        routes = paths.find_links(namespace, self._before, tokens.keys())
        self._routes = {str(tokens[key]): links for key, links in routes.items()}

    def finish(self) -> list[str]:
        """Returns what to tell the user."""
        namespace, scope = self._namespace, self._namespace.globals
        made = {
            token: value
            for token, links in self._routes.items()
            if (value := self._follow(links)) is not None
        }
        for name in namespace.variables().keys() - self._before.keys() - self._tied:
            del scope[name]
        scope.update({name: value for name, value in self._before.items() if name not in self._tied})

        # What the cells changed in place, and what has a placeholder in it, comes from the checkpoint.
        entries, digests, notes = self._tracker.entries(), Digests(), []
        for group in set(self._tracker.groups.values()):
            if group.is_pool or not self._tied.isdisjoint(group.names):
                continue
            awaits = any(lost.token in made for part in group.stored for lost in part.lost)
            if not awaits and (
                group not in self._tracker.suspects() or self._tracker.as_it_was(group, entries, digests)
            ):
                continue
            if group.left_out:
                notes.append(f"`{group.names[0]}` is in no checkpoint, so what the cells did to it stays.")
            else:
                with OptionalFeature(f"What the cells did to `{group.names[0]}` could not be taken back"):
                    self._load_again(group, made)
        return notes + process_settings.apply(self._generators, process_settings.GENERATORS, whole=True)

    def _load_again(self, group: Tracked, made: dict[str, object]) -> None:
        live = LiveParts(self._namespace, group.names)
        live.keep_finalizers()
        self._namespace.kept = made | {token_of(obj): obj for obj in live.unsaved().values()}
        try:
            GroupLoader(self._namespace, self._checkpoints).load(group.stored[0])
        finally:
            self._namespace.kept = {}

    def _follow(self, links: list[Link | None]) -> Any:
        """To where a placeholder was. None unless something real is there now."""
        with BestEffort("finding a rebuilt object"):
            (_, name), *rest = filter(None, links)
            found = functools.reduce(paths.follow, rest, self._namespace.globals[name])
            return None if None in links or type(found) is Placeholder else found
        return None
