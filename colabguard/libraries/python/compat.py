"""Private names of the standard library's pools and threads."""

from __future__ import annotations

from typing import Any


def is_shut_down(executor: Any) -> bool:
    return bool(getattr(executor, "_shutdown", False) or getattr(executor, "_shutdown_thread", False))


def is_closed(pool: Any) -> bool:
    """Of a pool of `multiprocessing`."""
    return bool(pool._state != "RUN")
