"""Weights & Biases. A run lives in a service process, to which the notebook and the child both attach.

So a run crosses as its id, and `wandb.run` is a setting for transfer/ambient.py. Without that,
`Trainer` quietly starts another run.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import types
import weakref
from typing import TYPE_CHECKING, Any

from colabguard.transfer.facets import ATTRIBUTES
from colabguard.transfer.handling import Handling
from colabguard.transfer.instances import fill, new

if TYPE_CHECKING:
    from colabguard.transfer.writer import Writer

_LONGEST_FLUSH = 10.0
_SETTINGS = ("root_dir", "run_name", "run_notes", "run_tags")
_WATCHER = "wandb.integration.torch.wandb_torch"
_runs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # this process's, by id


def _sdk(name: str) -> Any:
    return importlib.import_module(f"wandb.sdk.{name}")


def start_service() -> None:
    """In the notebook, before a cell that may start a run: a service of the child's would end with it."""
    if "WANDB_SERVICE" not in os.environ and importlib.util.find_spec("wandb"):
        with contextlib.suppress(Exception):  # the child then tries for itself, and shows the error
            setup = _sdk("wandb_setup")
            earlier, setup._singleton = setup._singleton, None
            try:
                importlib.import_module("wandb").setup()
            finally:  # the new session has read the environment, which the user may be yet to set
                setup._singleton = earlier


def _id(run: Any) -> str | None:
    """None unless it is running, in a service."""
    if run is None or vars(run).get("_is_finished") or not (name := vars(run).get("_attach_id")):
        return None
    _runs[name] = run
    return str(name)


def _make_current(run: Any) -> None:
    if run is None:
        _sdk("lib.module").unset_globals()
    else:
        _sdk("wandb_init")._set_global_run(run)


def find_run(name: str) -> Any:
    wandb = importlib.import_module("wandb")
    current = wandb.run
    _id(current)
    if _id(run := _runs.get(name)) is None:
        run = _runs[name] = _sdk("wandb_init")._attach(name)
        run._is_attached = False  # or it warns that two processes may log at once, which ours never do
        _make_current(current)
    return run


def _let_go(run: Any) -> None:
    """The other process has finished the run. This does the part of `finish` that is local."""
    run._is_finished = run._atexit_cleanup_called = True
    checker = run._run_status_checker
    steps = [lambda: run._wl.remove_active_run(run), run._console_stop, *([checker.stop] if checker else [])]
    for step in (*steps, *(hook.call for hook in run._teardown_hooks)):
        with contextlib.suppress(Exception):
            step()


def flush(_: Any) -> None:
    """A round trip, after which the service has all that this process has logged."""
    if _id(run := sys.modules["wandb"].run) and hasattr(run._interface, "deliver_history_step"):
        run._interface.deliver_history_step().wait_or(timeout=_LONGEST_FLUSH)


def read_state(_: Any) -> dict[Any, Any]:
    wandb: Any = sys.modules["wandb"]
    if (name := _id(wandb.run)) is None:
        return {"run": None}
    run = wandb.run
    details = {
        "step": run._local_step,
        "config": dict(run.config._items),
        "watching": getattr(sys.modules.get(_WATCHER), "torch", None) is not None,
        **{setting: getattr(run._settings, setting) for setting in _SETTINGS},
    }
    return {"run": name} | {(name, key): value for key, value in details.items()}


def write_state(_: Any, key: Any, value: Any) -> None:
    """The service has heard of all this already."""
    run = sys.modules["wandb"].run
    if key == "run":
        if _id(run) and run._settings.reinit != "create_new":
            _let_go(run)
        _make_current(value and find_run(value))
    elif key[1] == "step":
        run._local_step = value
    elif key[1] == "config":
        run.config._items.update(value)
    elif key[1] in _SETTINGS:
        setattr(run._settings, key[1], value)
    elif value:  # the hooks of `wandb.watch` use a global that only that call sets
        vars(importlib.import_module(_WATCHER))["torch"] = importlib.import_module("torch")


class FinishedRun(types.SimpleNamespace):
    """The fields of a run that has ended, and so can no longer be attached to."""

    def finish(self, *args: Any, **kwargs: Any) -> None:
        """As for any finished run, there is nothing left to do."""


def _reduce_run(writer: Writer, run: Any) -> Any:
    if name := _id(run):
        return find_run, (name,)
    fields = {
        name: getattr(run, name) for name in ("id", "name", "project", "entity", "tags", "dir", "config")
    }
    return FinishedRun, (), fields | {"summary": run.summary._as_dict()}


def _part_of_run(name: str, callback: str) -> Handling:
    """For `run.config` and `run.summary`, which call back into their run."""

    def reduce(writer: Writer, part: Any) -> Any:
        run = getattr(vars(part).get(callback), "__self__", None)
        if _id(run):
            return getattr, (run, name)
        state = {key: None if callable(value) else value for key, value in vars(part).items()}
        return new, (type(part),), [(ATTRIBUTES, state)], None, None, fill

    return Handling(reduce)


HANDLINGS = {
    "wandb.sdk.wandb_run.Run": Handling(_reduce_run, fragile=True),
    "wandb.sdk.wandb_config.Config": _part_of_run("config", "_callback"),
    "wandb.sdk.wandb_summary.Summary": _part_of_run("summary", "_update_callback"),
}
