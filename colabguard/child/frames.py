"""Child process: tell the user's frames from those of libraries and from ours, and read them."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from colabguard.child.instrument import steps_optimizers
from colabguard.model.report import Frame
from colabguard.model.request import TIMED, Source
from colabguard.transfer.code import OURS, is_local_file
from colabguard.transfer.names import parse

sources: dict[str, Source] = {}
_without_counters: set[str] = set()  # the files of most frames under a step
_OPTIMIZED = 1  # CO_OPTIMIZED: a function's frame
_LIBRARY_COUNTERS = ("epoch", "step", "batch_idx")


def register(new: dict[str, Source], shell: Any) -> None:
    sources.update(new)
    _loop_names.cache_clear()
    for name, source in new.items():
        if name != TIMED:
            linecache.cache[name] = len(source.text), None, source.text.splitlines(keepends=True), name
        if source.cell is not None:
            getattr(shell.compile, "_filename_map", {})[name] = source.cell


def is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return name in sources or is_local_file(name)


def outward(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the caller up to the cell's own frame."""
    frame = frame or sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "run_code":
        yield frame
        frame = frame.f_back


def users_frames() -> list[FrameType]:
    return [frame for frame in outward() if is_users(frame)]


def describe(frame: FrameType, line: int | None = None) -> Frame:
    return Frame(frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name)


def current_stack() -> list[Frame]:
    return [describe(frame) for frame in outward()][::-1]


def source_of(file: str) -> str:
    return sources[file].text if file in sources else "".join(linecache.getlines(file))


def variables_of(frame: FrameType) -> dict[str, Any]:
    found = dict(live := frame.f_locals)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & _OPTIMIZED and frame.f_trace is None:
        live.clear()  # this cached copy would keep a step's tensors alive through the next one
    return found


def users_locals() -> dict[str, Any]:
    """The variables of the user's functions that are running. An inner one hides an outer one's."""
    functions = [frame for frame in users_frames() if frame.f_code.co_flags & _OPTIMIZED]
    return {name: value for frame in reversed(functions) for name, value in variables_of(frame).items()}


def name_of(value: object, frames: list[FrameType]) -> str | None:
    """The variable that holds this very object, in the innermost frame that has one."""
    for frame in frames:
        for name, held in variables_of(frame).items():
            if held is value and not name.startswith("_"):
                return name
    return None


def walk(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def hide_ours(error: BaseException | None, seen: set[int] | None = None) -> None:
    """Unlink our frames from the tracebacks of an exception and of those behind it."""
    seen = set() if seen is None else seen
    if error is None or id(error) in seen or len(seen) > 100:
        return
    seen.add(id(error))
    kept = [
        entry for entry in walk(error.__traceback__) if not entry.tb_frame.f_code.co_filename.startswith(OURS)
    ]
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
    BaseException.with_traceback(error, kept[0] if kept else None)
    group = error.args[1] if type(error).__name__.endswith("ExceptionGroup") else ()
    for other in (error.__cause__, error.__context__, *group):
        hide_ours(other, seen)


@functools.lru_cache(maxsize=1024)
def _loop_names(file: str, line: int) -> tuple[str, ...]:
    """The counters of the loops around a line, within its function, outermost first."""
    names: list[str] = []
    node: ast.AST | None = parse(source_of(file))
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


def loop_variables(frames: list[FrameType]) -> dict[str, float]:
    """Numbers only: a string may be a secret."""
    found: dict[str, float] = {}
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_filename in _without_counters:
            continue
        names = _loop_names(code.co_filename, frame.f_lineno) if is_users(frame) else _library_counters(code)
        if names:
            scope = variables_of(frame) if code.co_flags & _OPTIMIZED else frame.f_locals
            if "batch_idx" in names and hasattr(trainer := scope.get("trainer"), "current_epoch"):
                scope, names = {**scope, "epoch": trainer.current_epoch}, ("epoch", *names)  # type: ignore[union-attr]
            for name in names:
                value = scope.get(name)
                if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
                    value = value.item()  # type: ignore[union-attr]
                if type(value) in (int, float) and abs(value) < 1e300:  # type: ignore[arg-type]
                    found[name] = value  # type: ignore[assignment]
    return found


def loop_items(frames: list[FrameType]) -> Iterator[Any]:
    """What the user's loops last drew, taken apart by one level."""
    for frame in filter(is_users, frames):
        scope = variables_of(frame)
        for value in map(scope.get, _loop_names(frame.f_code.co_filename, frame.f_lineno)):
            parts = list(value.values()) if isinstance(value, dict) else value
            yield from parts if isinstance(parts, list | tuple) else [value]


def _library_counters(code: Any) -> tuple[str, ...]:
    if "/torch/" in code.co_filename or code.co_filename.startswith(OURS):
        _without_counters.add(code.co_filename)
        return ()
    return tuple(filter(code.co_varnames.__contains__, _LIBRARY_COUNTERS))
