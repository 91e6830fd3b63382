"""Name and describe the variables of a line, and find those that hold the most memory."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from colabguard.code import frames
from colabguard.code.names import parse
from colabguard.compat.frames import variables_of
from colabguard.log import BestEffort
from colabguard.model.findings import Holder
from colabguard.model.report import Variable
from colabguard.model.units import MIB, counted
from colabguard.plugins.values import Weight, first_answer
from colabguard.transfer.graph.paths import is_leaf
from colabguard.transfer.namespace import SHELL_NAMES
from colabguard.transfer.pickling.components import own_dict

_MOST = 8
_SHORT = 6  # items, of a container that is shown whole
_SEARCHED = 16  # items, of a container in which a name is looked for
_MOST_SCANNED = 100_000
_MISSING = object()


def names_around(stack: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    """Yield the variables of the user's frames, outermost first, and then what lies directly in those."""
    scopes = [variables_of(frame) for frame in stack if frames.is_users(frame)]
    variables = [
        item for scope in scopes for item in scope.items() if item[0][0] != "_" and item[0] not in SHELL_NAMES
    ]
    yield from variables
    for name, value in variables:
        cls = type(value)
        if cls is dict and len(value) <= _SEARCHED:
            yield from ((f"{name}[{key!r}]", held) for key, held in value.items() if type(key) in (str, int))
        elif cls in (list, tuple) and len(value) <= _SEARCHED:
            yield from ((f"{name}[{index}]", held) for index, held in enumerate(value))
        elif cls.__dictoffset__ and not is_leaf(value) and not issubclass(cls, type):
            yield from (
                (f"{name}.{key}", held) for key, held in list(own_dict(value).items()) if key[:1] != "_"
            )


def name_of(obj: object, stack: Iterable[FrameType]) -> str | None:
    return next((name for name, value in names_around(stack) if value is obj), None)


def used_on(frame: FrameType, line: int) -> list[tuple[str, Any]]:
    """Return the values that the statement on a line reads, each under its expression."""
    scope = frame.f_globals | variables_of(frame)
    found = {}
    for node in _expressions(frames.source_of(frame.f_code.co_filename), line):
        if (value := _look_up(node, scope)) is not _MISSING:
            found[ast.unparse(node)] = value
    return list(found.items())


@functools.lru_cache(maxsize=4)
def _statements(source: str) -> list[ast.stmt]:
    return [node for node in ast.walk(parse(source)) if isinstance(node, ast.stmt)]


@functools.lru_cache(maxsize=16)  # a replay for the debugger asks at each visit to a line
def _expressions(source: str, line: int) -> list[ast.expr]:
    around = [node for node in _statements(source) if node.lineno <= line <= (node.end_lineno or 0)]
    # Several may share the line. Of a block, only the header counts.
    start = max((node.lineno for node in around), default=0)
    parts = [part for node in around if node.lineno == start for part in ast.iter_child_nodes(node)]
    updated = [node.target for node in around if isinstance(node, ast.AugAssign)]
    found = [
        node
        for part in parts
        if isinstance(part, ast.expr | ast.withitem)
        for node in ast.walk(part)
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        and (isinstance(node.ctx, ast.Load) or node in updated)
    ]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset, node.end_col_offset))


def _look_up(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return scope.get(name, _MISSING)
        case ast.Constant(value):
            return value
        case ast.Attribute(owner, name) if (held := _look_up(owner, scope)) is not _MISSING:
            return inspect.getattr_static(held, name, _MISSING)
        case ast.Subscript(owner, index):
            held = _look_up(owner, scope)
            key = _look_up(index, scope)
            if type(held) is dict and type(key) in (str, int):
                return held.get(key, _MISSING)
            if type(held) in (list, tuple) and type(key) is int and -len(held) <= key < len(held):
                return held[key]
    return _MISSING


def describe_all(named: list[tuple[str, Any]]) -> list[tuple[Variable, Any]]:
    """Describe the variables that are worth it, and return each description with its value."""
    found: dict[str, tuple[Variable, Any]] = {}
    for name, value in named:
        with BestEffort("describing a variable"):
            found |= {variable.name: (variable, held) for variable, held in _describe(name, value)}
    with_shapes_first = sorted(found.values(), key=lambda entry: entry[0].shape is None)
    return with_shapes_first[:_MOST]


def _by_library(name: str, value: Any) -> Variable | None:
    return first_answer(lambda support: support.describe(name, value))


def _describe(name: str, value: Any) -> Iterator[tuple[Variable, Any]]:
    cls = type(value)
    if cls in (int, float):
        yield Variable(name, "", detail=f"= {value:.6g}" if cls is float else f"= {value}"), value
    elif variable := _by_library(name, value):
        yield variable, value
    elif cls in (list, tuple, deque, dict, set):
        keys = value if cls is dict else range(len(value)) if cls is not set else ()
        is_short = len(value) <= _SHORT and all(type(key) in (str, int) for key in keys)
        parts = (
            [(_by_library(f"{name}[{key!r}]", value[key]), value[key]) for key in keys] if is_short else []
        )
        if any(part for part, _ in parts):
            yield from ((part, held) for part, held in parts if part)
        else:
            first = _by_library("", next(iter(value.values() if cls is dict else value), None))
            holds = f", the first {dataclasses.replace(first, size=0)}" if first else ""
            detail = f"of {counted(len(value), 'item')}{holds}"
            yield (
                Variable(name, cls.__name__, size=first.size * len(value) if first else 0, detail=detail),
                value,
            )


def first_nonfinite(value: Any, *, on_devices: bool) -> tuple[list[int], float] | None:
    if type(value) in (list, tuple):
        numbers = enumerate(value[:_MOST_SCANNED])
        return next(
            (([at], each) for at, each in numbers if type(each) is float and not math.isfinite(each)), None
        )
    with BestEffort("looking for a NaN"):
        return first_answer(lambda support: support.first_nonfinite(value, on_devices=on_devices))
    return None


_SAMPLE = 16
_DEEPEST = 3
_WORTH_NAMING = 20 * MIB
_LONG_GRAPH = 200  # nodes
_CONTAINERS = (list, tuple, set, deque, dict)


def _weigh(value: Any, depth: int = 0) -> Weight:
    if not isinstance(value, _CONTAINERS):
        return first_answer(lambda support: support.weigh(value)) or Weight(sys.getsizeof(value))
    items = value.values() if isinstance(value, dict) else value
    sample = [_weigh(item, depth + 1) for item in itertools.islice(items, _SAMPLE if depth < _DEEPEST else 0)]
    scale = len(value) / max(1, len(sample))
    size = sum(weight.size for weight in sample)
    nodes = sum(weight.nodes for weight in sample)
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
    """Return the likeliest holders of memory, largest first.

    `unchanged` has the ids of the buffers that were sent.
    """
    found: dict[int, Holder | None] = dict.fromkeys(unchanged)
    for scope in filter(frames.is_users, reversed(stack)):
        for variable, held in variables_of(scope).items():
            with BestEffort("weighing a variable"):
                for name, value in () if variable.startswith("_") else _candidates(variable, held):
                    if id(value) not in found:
                        found[id(value)] = _as_holder(name, value)
    return sorted(filter(None, found.values()), key=lambda holder: -holder.size)[:3]
