"""A run crosses as its id, by which the other process attaches to it."""

from __future__ import annotations

import functools
import importlib
import types
import weakref
from typing import Any

from colabguard.libraries.trackers.wandb import compat
from colabguard.model.process import this_process
from colabguard.transfer.adapters.instances import fill, new
from colabguard.transfer.pickling.components import ATTRIBUTES
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport
from colabguard.transfer.pickling.writer import Writer

_runs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # this process's, by id


def running_id(run: Any) -> str | None:
    """The id by which `find_run` finds a run in either process. None unless it is running."""
    if name := compat.attach_id(run):
        _runs[name] = run
    return name or None


@functools.cache
def _disabled_run() -> Any:
    return importlib.import_module("wandb").init(mode="disabled")


def find_run(name: str) -> Any:
    if this_process.is_replay:  # its steps are in the real run already
        return _disabled_run()
    current = importlib.import_module("wandb").run
    running_id(current)
    if running_id(run := _runs.get(name)) is None:
        run = _runs[name] = compat.attach(name)
        compat.make_current(current)
    return run


class FinishedRun(types.SimpleNamespace):
    """The fields of a run that has ended, and so can no longer be attached to."""

    def finish(self, *args: Any, **kwargs: Any) -> None:
        """As for any finished run, there is nothing left to do."""


def _reduce_run(writer: Writer, run: Any) -> Any:
    if name := running_id(run):
        return find_run, (name,)
    fields = {
        name: getattr(run, name) for name in ("id", "name", "project", "entity", "tags", "dir", "config")
    }
    return FinishedRun, (), fields | {"summary": compat.summary_of(run)}


def _part_of_run(name: str) -> TypeAdapter:
    """For `run.config` and `run.summary`, which call back into their run."""

    def reduce(writer: Writer, part: Any) -> Any:
        run = getattr(vars(part).get(compat.CALLBACK_OF[name]), "__self__", None)
        if running_id(run):
            return getattr, (run, name)
        state = {key: None if callable(value) else value for key, value in vars(part).items()}
        return new, (type(part),), [(ATTRIBUTES, state)], None, None, fill

    return TypeAdapter(reduce)


ADAPTERS = TypeSupport(
    {
        "wandb.sdk.wandb_run.Run": TypeAdapter(_reduce_run, fragile=True),
        "wandb.sdk.wandb_config.Config": _part_of_run("config"),
        "wandb.sdk.wandb_summary.Summary": _part_of_run("summary"),
    }
)
