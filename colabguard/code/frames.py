"""Child process: tell the user's frames from those of libraries and from ours, and read them."""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from colabguard.code.origins import OURS, is_local_file
from colabguard.compat.frames import function_name, is_function, variables_of
from colabguard.model.cell import Source
from colabguard.model.report import Frame

sources: dict[str, Source] = {}


def is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return name in sources or is_local_file(name)


def is_users_code(code: CodeType) -> bool:
    return code.co_filename in sources or is_local_file(code.co_filename)


def runs_users_code(thread: threading.Thread) -> bool:
    """Return whether this is a background thread with one of the user's frames on its stack."""
    frame = sys._current_frames().get(thread.ident or 0)
    return thread is not threading.main_thread() and frame is not None and any(map(is_users, outward(frame)))


def outward(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames from this one, or else the caller's, up to the cell's own."""
    frame = frame or sys._getframe(1)
    while frame is not None and (frame.f_code.co_name != "run_code" or is_users(frame)):
        yield frame
        frame = frame.f_back


def users_frames() -> list[FrameType]:
    return [frame for frame in outward() if is_users(frame)]


def as_frame(frame: FrameType, line: int | None = None) -> Frame:
    return Frame(frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name)


def line_in(code: CodeType, place: Frame) -> int | None:
    """Return the line of this code that a frame of a report stands for, if any.

    Such a frame has only a short name for the file.
    """
    if function_name(code.co_name) != place.function:
        return None
    if source := sources.get(code.co_filename):
        return place.line - source.offset if place.file == f"Cell [{source.cell}]" else None
    return place.line if code.co_filename.endswith(place.file.removeprefix("~")) else None


def current_stack() -> list[Frame]:
    return [as_frame(frame) for frame in outward()][::-1]


def source_of(file: str) -> str:
    return sources[file].text if file in sources else "".join(linecache.getlines(file))


def users_locals() -> dict[str, Any]:
    """Return the variables of the user's functions that are running. An inner one hides an outer one's."""
    functions = [frame for frame in users_frames() if is_function(frame)]
    return {name: value for frame in reversed(functions) for name, value in variables_of(frame).items()}


def name_of(value: object, frames: list[FrameType]) -> str | None:
    """Return the variable that holds this very object, in the innermost frame that has one."""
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
