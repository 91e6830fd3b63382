"""The variables of a line: their names as the user knows them, and their descriptions."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from colabguard.code import frames
from colabguard.code.names import parse
from colabguard.compat.frames import variables_of
from colabguard.log import BestEffort
from colabguard.model.report import Variable
from colabguard.model.units import counted
from colabguard.plugins.values import first_answer
from colabguard.transfer.graph.paths import is_leaf
from colabguard.transfer.namespace import SHELL_NAMES
from colabguard.transfer.pickling.components import own_dict

_MOST = 8
_SHORT = 6  # items, of a container that is shown whole
_SEARCHED = 16  # items, of a container in which a name is looked for
_MOST_SCANNED = 100_000
_MISSING = object()


def names_around(stack: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    """The variables of the user's frames, outermost first, and then what lies directly in those."""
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
    """The values that the statement there reads, each under its expression."""
    scope, found = frame.f_globals | variables_of(frame), {}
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
            held, key = _look_up(owner, scope), _look_up(index, scope)
            if type(held) is dict and type(key) in (str, int):
                return held.get(key, _MISSING)
            if type(held) in (list, tuple) and type(key) is int and -len(held) <= key < len(held):
                return held[key]
    return _MISSING


def describe_all(named: list[tuple[str, Any]]) -> list[tuple[Variable, Any]]:
    """Those worth a description, each with its value."""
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
