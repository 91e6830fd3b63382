"""Weights & Biases: a run lives in a service process, to which the notebook and the child both attach."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
import types
import weakref
from typing import Any

from colabguard.log import BestEffort
from colabguard.model.process import this_process
from colabguard.transfer.adapters.instances import fill, new
from colabguard.transfer.pickling.components import ATTRIBUTES
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport
from colabguard.transfer.pickling.writer import Writer
from colabguard.transfer.process_settings import Service, Setting

_LONGEST_FLUSH = 10.0
_WATCHER = "wandb.integration.torch.wandb_torch"
RUN_SETTINGS = ("root_dir", "run_name", "run_notes", "run_tags")
CALLBACK_OF = {"config": "_callback", "summary": "_update_callback"}  # by which each calls into its run

_ADDRESS = "WANDB_SERVICE"

_runs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # this process's, by id


def _sdk(name: str) -> Any:
    return importlib.import_module(f"wandb.sdk.{name}")


def start_service() -> None:
    setup = _sdk("wandb_setup")
    earlier = setup._singleton
    setup._singleton = None
    try:
        importlib.import_module("wandb").setup()
    finally:  # the new session has read the environment, which the user may be yet to set
        setup._singleton = earlier


def attach_id(run: Any) -> str | None:
    """Return the id by which to attach to a run, or None unless it is running in a service."""
    return None if run is None or vars(run).get("_is_finished") else vars(run).get("_attach_id")


def attach(name: str) -> Any:
    run = _sdk("wandb_init")._attach(name)
    run._is_attached = False  # or it warns that two processes may log at once, which ours never do
    return run


def make_current(run: Any) -> None:
    if run is None:
        _sdk("lib.module").unset_globals()
    else:
        _sdk("wandb_init")._set_global_run(run)


def let_go(run: Any) -> None:
    """Do the local part of `finish`, for a run that the other process has finished."""
    if run._settings.reinit == "create_new":  # it lives on beside the current one
        return
    run._is_finished = True
    run._atexit_cleanup_called = True
    checker = run._run_status_checker
    steps = [lambda: run._wl.remove_active_run(run), run._console_stop, *([checker.stop] if checker else [])]
    for step in (*steps, *(hook.call for hook in run._teardown_hooks)):
        with BestEffort("finishing a W&B run"):
            step()


def flush(run: Any) -> None:
    """Make a round trip to the service, after which it has all that this process has logged."""
    if hasattr(run._interface, "deliver_history_step"):
        run._interface.deliver_history_step().wait_or(timeout=_LONGEST_FLUSH)


def read_details(run: Any) -> dict[str, Any]:
    """Return what a process keeps of a run, beside what the service keeps."""
    return {
        "step": run._local_step,
        "config": dict(run.config._items),
        "watching": getattr(sys.modules.get(_WATCHER), "torch", None) is not None,
        **{setting: getattr(run._settings, setting) for setting in RUN_SETTINGS},
    }


def write_detail(run: Any, key: str, value: Any) -> None:
    if key == "step":
        run._local_step = value
    elif key == "config":
        run.config._items.update(value)
    elif key in RUN_SETTINGS:
        setattr(run._settings, key, value)
    elif value:  # the hooks of `wandb.watch` use a global that only that call sets
        vars(importlib.import_module(_WATCHER))["torch"] = importlib.import_module("torch")


def summary_of(run: Any) -> dict[str, Any]:
    return dict(run.summary._as_dict())


def _start() -> None:
    if _ADDRESS not in os.environ and importlib.util.find_spec("wandb"):
        with BestEffort("starting W&B's service"):  # the child then tries for itself, and shows the error
            start_service()


SERVICE = Service(_start, _ADDRESS)


def running_id(run: Any) -> str | None:
    """Return the id by which `find_run` finds a run in either process, or None unless it is running.

    A running run is also recorded under that id in this process.
    """
    if name := attach_id(run):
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
    run = _runs.get(name)
    if running_id(run) is None:
        run = attach(name)
        _runs[name] = run
        make_current(current)
    return run


class FinishedRun(types.SimpleNamespace):
    """The fields of a run that has ended, and so can no longer be attached to."""

    def finish(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: as for any finished run, there is nothing left to do."""


def _reduce_run(writer: Writer, run: Any) -> Any:
    if name := running_id(run):
        return find_run, (name,)
    fields = {
        name: getattr(run, name) for name in ("id", "name", "project", "entity", "tags", "dir", "config")
    }
    return FinishedRun, (), fields | {"summary": summary_of(run)}


def _part_of_run(name: str) -> TypeAdapter:
    """Return the adapter for `run.config` or `run.summary`, which call back into their run."""

    def reduce(writer: Writer, part: Any) -> Any:
        run = getattr(vars(part).get(CALLBACK_OF[name]), "__self__", None)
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


def _flush(_: Any) -> None:
    run = sys.modules["wandb"].run
    if running_id(run):
        flush(run)


def _read_state(_: Any) -> dict[Any, Any]:
    run = sys.modules["wandb"].run
    name = running_id(run)
    if name is None:
        return {"run": None}
    return {"run": name} | {(name, key): value for key, value in read_details(run).items()}


def _write_state(_: Any, key: Any, value: Any) -> None:
    """Set the current run, or one of its details, in this process only.

    The service has heard of the change already.
    """
    run = sys.modules["wandb"].run
    if key == "run":
        if running_id(run):
            let_go(run)
        make_current(value and find_run(value))
    else:
        write_detail(run, key[1], value)


SETTINGS = {"wandb": Setting("The W&B run", "wandb.sdk.wandb_run", _read_state, _write_state, flush=_flush)}
