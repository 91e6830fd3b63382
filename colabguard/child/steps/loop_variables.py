"""Child process: the counters of the loops that are running, which name a step: `epoch = 2, i = 16`."""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

from colabguard.child import frames
from colabguard.child.program.sites import steps_optimizers
from colabguard.child.steps.support import step_support
from colabguard.child.values import as_number
from colabguard.compat.python import top_level_variables
from colabguard.transfer.source.names import parse
from colabguard.transfer.source.origins import OURS

_LIBRARY_COUNTERS = ("epoch", "step", "batch_idx")
_without_counters: set[str] = set()  # the files of most frames under a step


@functools.lru_cache(maxsize=1024)
def _loop_names(file: str, line: int) -> tuple[str, ...]:
    """The counters of the loops around a line, within its function, outermost first."""
    names: list[str] = []
    node: ast.AST | None = parse(frames.source_of(file))
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names = []
        elif isinstance(node, ast.For | ast.AsyncFor) and not steps_optimizers(node):
            targets = [name for name in ast.walk(node.target) if isinstance(name, ast.Name)]
            names += [name.id for name in sorted(targets, key=lambda name: name.col_offset)]
        elif isinstance(node, ast.While):
            counted = (inner.target for inner in ast.walk(node) if isinstance(inner, ast.AugAssign))
            tested = {name.id for name in ast.walk(node.test) if isinstance(name, ast.Name)}
            found = [target.id for target in counted if isinstance(target, ast.Name)]
            names += [name for name in found if name in tested] or found[:2]
        node = next((child for child in ast.iter_child_nodes(node) if _spans(child, line)), None)
    return tuple(name for name in dict.fromkeys(names) if name != "_")


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0)


def named_loop_items(stack: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """What the user's loops last drew, taken apart by one level."""
    for frame in filter(frames.is_users, stack):
        scope = frames.variables_of(frame)
        for name in _loop_names(frame.f_code.co_filename, frame.f_lineno):
            value = scope.get(name)
            if isinstance(value, dict | list | tuple):
                parts = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}[{key!r}]", part) for key, part in parts)
            else:
                yield name, value


def loop_items(stack: list[FrameType]) -> Iterator[Any]:
    for _, value in named_loop_items(stack):
        yield value


def forget_sources() -> None:
    """Before each cell: a file name may have another text by now."""
    _loop_names.cache_clear()


def loop_variables(stack: list[FrameType]) -> dict[str, float]:
    """Numbers only: a string may be a secret."""
    found: dict[str, float] = {}
    for frame in reversed(stack):
        if frame.f_code.co_filename not in _without_counters:
            for name, value in _counters_in(frame).items():
                number = value if type(value) in (int, float) else as_number(value)
                if number is not None and abs(number) < 1e300:
                    found[name] = number
    return found


def _counters_in(frame: FrameType) -> dict[str, Any]:
    code, is_users = frame.f_code, frames.is_users(frame)
    names = _loop_names(code.co_filename, frame.f_lineno) if is_users else _library_counters(code)
    if not names:
        return {}
    scope = frames.variables_of(frame) if frames.is_function(frame) else top_level_variables(frame)
    counters = {name: scope.get(name) for name in names}
    for support in () if is_users else step_support():
        counters = support.outer_counters(counters, scope) | counters
    return counters


def _library_counters(code: types.CodeType) -> tuple[str, ...]:
    file = code.co_filename
    if file.startswith(OURS) or any(support.has_no_loops(file) for support in step_support()):
        _without_counters.add(file)
        return ()
    return tuple(filter(code.co_varnames.__contains__, _LIBRARY_COUNTERS))
