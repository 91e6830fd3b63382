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
from colabguard.compat.python import target_of
from colabguard.model.events import AwaitingThreads, Event, Informed
from colabguard.model.units import listed
from colabguard.transfer.source.names import parse
from colabguard.transfer.source.origins import is_local

_LOOK_EVERY = 0.05  # seconds
_QUIETLY_FOR = 1.0
_WITHOUT_AN_END_FOR = 10.0  # a server or a monitor never ends


def at_work(earlier: set[threading.Thread]) -> list[threading.Thread]:
    """Return the threads that are running the user's code, or are about to, and are not among these."""
    fresh = [thread for thread in threading.enumerate() if thread not in earlier]
    return [each for each in fresh if frames.runs_users_code(each) or _has_users_target(each)]


def wait_for_threads(earlier: set[threading.Thread], longest: float, send: Callable[[Event], None]) -> None:
    """Wait until they have ended, or have shown for a while that they may never, or `longest` is up."""
    if not (threads := at_work(earlier) or _after_a_pause(earlier)):
        return
    send(AwaitingThreads())
    began = last_with_an_end = time.monotonic()
    has_told = False
    while threads:
        now = time.monotonic()
        if not all(map(_may_never_end, threads)):
            last_with_an_end = now
        if now - last_with_an_end > _WITHOUT_AN_END_FOR or now - began > longest:
            return
        if not has_told and now - began > _QUIETLY_FOR:
            names, has_told = listed([f"`{thread.name}`" for thread in threads]), True
            send(
                Informed(f"colabguard: waiting for {names}, so that its work comes back. Stop ends the wait.")
            )
        time.sleep(_LOOK_EVERY)
        threads = at_work(earlier) or _after_a_pause(earlier)


def _after_a_pause(earlier: set[threading.Thread]) -> list[threading.Thread]:
    """Look again if there is a pool, whose thread may be between two tasks."""
    if not any("Pool" in thread.name or "(worker)" in thread.name for thread in threading.enumerate()):
        return []
    time.sleep(_LOOK_EVERY / 5)
    return at_work(earlier)


def _has_users_target(thread: threading.Thread) -> bool:
    """Return whether it was given a function of the cell's, or a method such as `results.append`."""
    target = thread.function if isinstance(thread, threading.Timer) else target_of(thread)
    changes_a_container = type(getattr(target, "__self__", None)) in (list, dict, set)
    module = str(getattr(target, "__module__", None))
    return changes_a_container or module == "__main__" or is_local(sys.modules.get(module))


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
