"""Pools, threads, futures, generators and connections that have ended.

A checkpoint holds an equivalent of each.
"""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from colabguard.transfer.pickling.type_adapter import AdapterTable, TypeAdapter, Unpicklable, only_when_stored


def is_shut_down(executor: Any) -> bool:
    return bool(getattr(executor, "_shutdown", False) or getattr(executor, "_shutdown_thread", False))


def is_closed(pool: Any) -> bool:
    """Return whether a pool of `multiprocessing` is closed."""
    return bool(pool._state != "RUN")


def new_shut_down_executor() -> Any:
    executor = concurrent.futures.ThreadPoolExecutor(1)
    executor.shutdown()
    return executor


def new_closed_pool() -> Any:
    from multiprocessing.pool import ThreadPool

    with ThreadPool(1) as pool:
        return pool


def new_ended_thread(name: str) -> threading.Thread:
    thread = threading.Thread(name=name)
    thread.start()
    thread.join()
    return thread


def new_exhausted_generator() -> Iterator[None]:
    generator = (None for _ in ())
    generator.close()
    return generator


def new_closed_connection() -> Any:
    import sqlite3

    connection = sqlite3.connect(":memory:")
    connection.close()
    return connection


def new_done_future(result: object, error: BaseException | None) -> Any:
    future = concurrent.futures.Future[Any]()
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
    return future


def _is_closed_connection(connection: Any) -> bool:
    try:
        _ = connection.total_changes
    except connection.ProgrammingError:
        return True
    return False


def _outcome(future: Any) -> tuple[object, BaseException | None]:
    return (None, error) if (error := future.exception()) is not None else (future.result(), None)


def _once_spent(
    is_spent: Callable[[Any], bool],
    make: Callable[..., Any],
    arguments: Callable[[Any], Any] = lambda obj: (),
) -> TypeAdapter:
    def reduce(writer: object, obj: Any) -> Any:
        is_subclass = type(obj).__module__.partition(".")[0] not in sys.stdlib_module_names  # with state
        if is_subclass or not is_spent(obj):
            raise Unpicklable("it belongs to one process")
        return make, arguments(obj)

    return only_when_stored(reduce)


SPENT_ADAPTERS: AdapterTable = {
    "concurrent.futures._base.Executor": _once_spent(is_shut_down, new_shut_down_executor),
    "concurrent.futures._base.Future": _once_spent(
        lambda future: future.done() and not future.cancelled(), new_done_future, _outcome
    ),
    "multiprocessing.pool.Pool": _once_spent(is_closed, new_closed_pool),
    "threading.Thread": _once_spent(
        lambda thread: thread.ident is not None and not thread.is_alive(),
        new_ended_thread,
        lambda thread: (thread.name,),
    ),
    "builtins.generator": _once_spent(lambda generator: generator.gi_frame is None, new_exhausted_generator),
    "sqlite3.Connection": _once_spent(_is_closed_connection, new_closed_connection),
}
