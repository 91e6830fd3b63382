"""Child process: the name by which the user knows an object."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from colabguard.child import frames
from colabguard.transfer.graph.paths import is_leaf
from colabguard.transfer.namespace import SHELL_NAMES
from colabguard.transfer.pickling.components import own_dict

_SHORT = 16


def names_around(stack: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    """The variables of the user's frames, outermost first, and then what lies directly in those."""
    scopes = [frames.variables_of(frame) for frame in stack if frames.is_users(frame)]
    variables = [
        item for scope in scopes for item in scope.items() if item[0][0] != "_" and item[0] not in SHELL_NAMES
    ]
    yield from variables
    for name, value in variables:
        cls = type(value)
        if cls is dict and len(value) <= _SHORT:
            yield from ((f"{name}[{key!r}]", held) for key, held in value.items() if type(key) in (str, int))
        elif cls in (list, tuple) and len(value) <= _SHORT:
            yield from ((f"{name}[{index}]", held) for index, held in enumerate(value))
        elif cls.__dictoffset__ and not is_leaf(value) and not issubclass(cls, type):
            yield from (
                (f"{name}.{key}", held) for key, held in list(own_dict(value).items()) if key[:1] != "_"
            )


def name_of(obj: object, stack: Iterable[FrameType]) -> str | None:
    return next((name for name, value in names_around(stack) if value is obj), None)
