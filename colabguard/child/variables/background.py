"""Child process: notice the user's threads and tasks, and wait for those whose work must come back."""

from __future__ import annotations

import ast
import asyncio
import functools
import itertools
import linecache
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from colabguard.code import frames
from colabguard.code.names import parse
from colabguard.code.origins import is_local
from colabguard.compat.python import target_of
from colabguard.model.events import AwaitingThreads, Event, Informed
from colabguard.model.units import listed

_LOOK_EVERY = 0.05  # seconds
_QUIETLY_FOR = 1.0
_WITHOUT_AN_END_FOR = 10.0  # a server or a monitor never ends


def at_work(earlier: set[threading.Thread]) -> list[threading.Thread]:
    """Return the threads that are running the user's code, or are about to, and are not among these."""
    fresh = [thread for thread in threading.enumerate() if thread not in earlier]
    return [each for each in fresh if frames.runs_users_code(each) or _has_users_target(each)]


def wait_for_threads(earlier: set[threading.Thread], longest: float, send: Callable[[Event], None]) -> None:
    """Wait for the user's threads that are not among `earlier`.

    The wait is over once they have ended, or have shown for a while that they may never, or `longest` is up.
    """
    if not (threads := at_work(earlier) or _after_a_pause(earlier)):
        return
    send(AwaitingThreads())
    began = time.monotonic()
    last_with_an_end = began
    has_told = False
    while threads:
        now = time.monotonic()
        if not all(map(_may_never_end, threads)):
            last_with_an_end = now
        if now - last_with_an_end > _WITHOUT_AN_END_FOR or now - began > longest:
            return
        if not has_told and now - began > _QUIETLY_FOR:
            names = listed([f"`{thread.name}`" for thread in threads])
            has_told = True
            send(
                Informed(f"colabguard: waiting for {names}, so that its work comes back. Stop ends the wait.")
            )
        time.sleep(_LOOK_EVERY)
        threads = at_work(earlier) or _after_a_pause(earlier)


def _after_a_pause(earlier: set[threading.Thread]) -> list[threading.Thread]:
    """Look again for threads at work if there is a pool, whose thread may be between two tasks."""
    if not any("Pool" in thread.name or "(worker)" in thread.name for thread in threading.enumerate()):
        return []
    time.sleep(_LOOK_EVERY / 5)
    return at_work(earlier)


def _has_users_target(thread: threading.Thread) -> bool:
    """Return whether a thread was given a function of the cell's, or a method such as `results.append`."""
    target = thread.function if isinstance(thread, threading.Timer) else target_of(thread)
    changes_a_container = type(getattr(target, "__self__", None)) in (list, dict, set)
    module = str(getattr(target, "__module__", None))
    return changes_a_container or module == "__main__" or is_local(sys.modules.get(module))


def _may_never_end(thread: threading.Thread) -> bool:
    """Return whether a thread is a daemon or a timer, or is inside a `while` loop or a wait."""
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


class BackgroundWork:
    """A check for threads and tasks that work in the background.

    Make it as the child starts, when only the kernel's own threads exist.
    """

    def __init__(self) -> None:
        self._own = set(threading.enumerate())
        self._was_going_on = False

    def is_going_on(self) -> bool:
        """Return whether a thread or one of the user's tasks is at work.

        A daemon that runs none of the user's code, such as tqdm's monitor, does not count.
        """
        threads = set(threading.enumerate()) - self._own
        self._was_going_on = any(
            not thread.daemon or frames.runs_users_code(thread) for thread in threads
        ) or any(map(_is_users, asyncio.all_tasks()))
        return self._was_going_on

    def may_have_run(self) -> bool:
        """Return whether background work may have run since the last look."""
        return self._was_going_on or self.is_going_on()


def users_threads() -> list[str]:
    """Return the threads that are running the user's code, by name."""
    return [f"the thread `{each.name}`" for each in threading.enumerate() if frames.runs_users_code(each)]


def users_tasks() -> list[str]:
    return [f"the task `{task.get_name()}`" for task in asyncio.all_tasks() if _is_users(task)]


def _is_users(task: asyncio.Task[Any]) -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None)
    return frame is not None and frames.is_users(frame)
