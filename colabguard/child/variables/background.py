"""Child process: notice threads and tasks that may change variables between cells."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

from colabguard.child import frames


class BackgroundWork:
    """Made as the child starts, when only the kernel's own threads exist."""

    def __init__(self) -> None:
        self._own = set(threading.enumerate())
        self._was_going_on = False

    def is_going_on(self) -> bool:
        """A daemon that runs none of the user's code, such as tqdm's monitor, does not count."""
        threads = set(threading.enumerate()) - self._own
        self._was_going_on = any(
            not thread.daemon or frames.runs_users_code(thread) for thread in threads
        ) or any(map(_is_users, asyncio.all_tasks()))
        return self._was_going_on

    def may_have_run(self) -> bool:
        """Since the last look."""
        return self._was_going_on or self.is_going_on()


def users_threads() -> list[str]:
    """Return the threads that are running the user's code, by name."""
    return [f"the thread `{each.name}`" for each in threading.enumerate() if frames.runs_users_code(each)]


def users_tasks() -> list[str]:
    return [f"the task `{task.get_name()}`" for task in asyncio.all_tasks() if _is_users(task)]


def _is_users(task: asyncio.Task[Any]) -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None)
    return frame is not None and frames.is_users(frame)
