"""Child process: of all that rerun cells make, keep only what a checkpoint could not hold."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Iterable
from typing import Any

from colabguard.log import BestEffort
from colabguard.model.checkpoint import Lost
from colabguard.transfer.graph import paths
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.components import Link, own_dict
from colabguard.transfer.pickling.placeholder import Placeholder, live_placeholders


class Rebuild:
    """Made before the cells are run again. They may bind `model` anew, which must not cost its training."""

    def __init__(self, namespace: Namespace, lost: Iterable[Lost]) -> None:
        self._namespace, self._before = namespace, namespace.variables()
        missing = {each.token: each for each in lost if each.is_missing}
        self._tied = {name for each in missing.values() for name in each.variables}
        self._placeholders = {id(held): held for held in live_placeholders() if held._token in missing}
        self._routes = paths.find_links(namespace, self._before, self._placeholders.keys())

    def finish(self) -> None:
        scope = self._namespace.globals
        made = {key: self._follow(links) for key, links in self._routes.items()}
        for name, value in self._before.items():
            if name not in self._tied and type(value) is not Placeholder:
                scope[name] = value
        for key, value in made.items():
            if value is not None and type(value) is not Placeholder:
                # The namespace is older than `gc.freeze`, and so is no referrer.
                _replace(key, value, [scope, *gc.get_referrers(self._placeholders[key])])

    def _follow(self, links: list[Link | None]) -> Any:
        with BestEffort("finding a rebuilt object"):
            (_, name), *rest = filter(None, links)
            return (
                functools.reduce(paths.follow, rest, self._namespace.globals[name])
                if None not in links
                else None
            )
        return None


def _replace(old_id: int, new: object, holders: list[Any]) -> None:
    """In every dict, list, attribute and closure among the holders."""
    for holder in holders:
        if isinstance(holder, list):
            holder[:] = [new if id(item) == old_id else item for item in holder]
        elif isinstance(holder, types.CellType):
            holder.cell_contents = new
        elif isinstance(holder, dict) or type(holder).__dictoffset__:
            entries = holder if isinstance(holder, dict) else own_dict(holder)
            entries.update({key: new for key, value in entries.items() if id(value) == old_id})
