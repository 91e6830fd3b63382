"""Just before it is stopped for memory, find the variables that hold the most."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from colabguard.code import frames
from colabguard.compat.frames import variables_of
from colabguard.log import BestEffort
from colabguard.model.findings import Holder
from colabguard.model.units import MIB
from colabguard.plugins.values import Weight, first_answer
from colabguard.transfer.graph.paths import is_leaf

_SAMPLE, _DEEPEST = 16, 3
_WORTH_NAMING, _LONG_GRAPH = 20 * MIB, 200  # bytes, nodes
_CONTAINERS = (list, tuple, set, deque, dict)


def _weigh(value: Any, depth: int = 0) -> Weight:
    if not isinstance(value, _CONTAINERS):
        return first_answer(lambda support: support.weigh(value)) or Weight(sys.getsizeof(value))
    items = value.values() if isinstance(value, dict) else value
    sample = [_weigh(item, depth + 1) for item in itertools.islice(items, _SAMPLE if depth < _DEEPEST else 0)]
    scale = len(value) / max(1, len(sample))
    size, nodes = sum(weight.size for weight in sample), sum(weight.nodes for weight in sample)
    return Weight(sys.getsizeof(value) + int(scale * size), int(scale * nodes))


def _candidates(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if is_leaf(value) and not isinstance(value, str | bytes):
        return
    small_dict = isinstance(value, dict) and len(value) <= _SAMPLE and all(type(key) is str for key in value)
    if small_dict and depth < _DEEPEST:
        for key, held in value.items():
            yield from _candidates(f"{name}[{key!r}]", held, depth + 1)
    elif isinstance(value, _CONTAINERS) or hasattr(type(value), "nbytes") or not hasattr(value, "__dict__"):
        yield name, value
    elif depth < 2:
        for key, held in list(vars(value).items())[:200]:
            yield from _candidates(f"{name}.{key}", held, depth + 1)


def _as_holder(name: str, value: Any) -> Holder | None:
    size, nodes = _weigh(value)
    items = len(value) if isinstance(value, _CONTAINERS) else None
    if items and nodes and (items > 2 or size > _WORTH_NAMING):
        return Holder(name, size, items, "graphs")
    if size > _WORTH_NAMING:
        return Holder(name, size, items, "growing graph" if nodes >= _LONG_GRAPH else "data")
    return None


def survey(stack: list[FrameType], unchanged: set[int]) -> list[Holder]:
    """The likeliest holders, largest first. `unchanged` has the ids of the buffers that were sent."""
    found: dict[int, Holder | None] = dict.fromkeys(unchanged)
    for scope in filter(frames.is_users, reversed(stack)):
        for variable, held in variables_of(scope).items():
            with BestEffort("weighing a variable"):
                for name, value in () if variable.startswith("_") else _candidates(variable, held):
                    if id(value) not in found:
                        found[id(value)] = _as_holder(name, value)
    return sorted(filter(None, found.values()), key=lambda holder: -holder.size)[:3]
