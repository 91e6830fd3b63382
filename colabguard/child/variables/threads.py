"""Child process: wait for the threads that a cell has started, so that what they change comes back."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from colabguard.child import frames
from colabguard.model.units import listed
from colabguard.transfer.source.names import parse

_LOOK_EVERY = 0.05  # seconds
_QUIETLY_FOR = 1.0
_WITHOUT_AN_END_FOR = 10.0  # a server or a monitor never ends


def at_work(earlier: set[threading.Thread]) -> list[threading.Thread]:
    """Return the threads that are running the user's code, or are about to, and are not among these."""
    fresh = [thread for thread in threading.enumerate() if thread not in earlier]
    return [each for each in fresh if frames.runs_users_code(each) or _is_users_timer(each)]


def wait_for_threads(earlier: set[threading.Thread], inform: Callable[[str], None]) -> None:
    """Wait until they have ended, or have shown for a while that they may never."""
    began = last_with_an_end = time.monotonic()
    has_told = False
    while set(threading.enumerate()) - earlier and (threads := at_work(earlier) or _after_a_pause(earlier)):
        now = time.monotonic()
        if not all(map(_may_never_end, threads)):
            last_with_an_end = now
        if now - last_with_an_end > _WITHOUT_AN_END_FOR:
            return
        if not has_told and now - began > _QUIETLY_FOR:
            names, has_told = listed([f"`{thread.name}`" for thread in threads]), True
            inform(f"colabguard: waiting for {names}, so that its work comes back. Stop ends the wait.")
        time.sleep(_LOOK_EVERY)


def _after_a_pause(earlier: set[threading.Thread]) -> list[threading.Thread]:
    """Look again: a thread may be just starting, or a pool's may be between two tasks."""
    time.sleep(_LOOK_EVERY / 5)
    return at_work(earlier)


def _is_users_timer(thread: threading.Thread) -> bool:
    function = thread.function if isinstance(thread, threading.Timer) else None
    return getattr(function, "__module__", None) == "__main__"


def _may_never_end(thread: threading.Thread) -> bool:
    """Return whether it is a daemon or a timer, or is inside a `while` loop or a wait."""
    frame = sys._current_frames().get(thread.ident or 0)
    inward = list(frames.outward(frame))[::-1] if frame else []
    called_by_user = itertools.dropwhile(lambda each: not frames.is_users(each), inward)
    return thread.daemon or isinstance(thread, threading.Timer) or any(map(_is_open_ended, called_by_user))


def _is_open_ended(frame: FrameType) -> bool:
    if frame.f_code is threading.Condition.wait.__code__:
        return True
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return any(frame.f_lineno in lines for lines in _while_loops(source))


@functools.lru_cache(maxsize=32)
def _while_loops(source: str) -> list[range]:
    loops = (node for node in ast.walk(parse(source)) if type(node) is ast.While)
    return [range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops]
