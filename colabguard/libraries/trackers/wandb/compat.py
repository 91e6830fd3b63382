"""Private names of wandb."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from colabguard.log import BestEffort

_LONGEST_FLUSH = 10.0
_WATCHER = "wandb.integration.torch.wandb_torch"
RUN_SETTINGS = ("root_dir", "run_name", "run_notes", "run_tags")
CALLBACK_OF = {"config": "_callback", "summary": "_update_callback"}  # by which each calls into its run


def _sdk(name: str) -> Any:
    return importlib.import_module(f"wandb.sdk.{name}")


def start_service() -> None:
    setup = _sdk("wandb_setup")
    earlier, setup._singleton = setup._singleton, None
    try:
        importlib.import_module("wandb").setup()
    finally:  # the new session has read the environment, which the user may be yet to set
        setup._singleton = earlier


def attach_id(run: Any) -> str | None:
    """None unless it is running, in a service."""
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
    """The other process has finished the run. This does the part of `finish` that is local."""
    if run._settings.reinit == "create_new":  # it lives on beside the current one
        return
    run._is_finished = run._atexit_cleanup_called = True
    checker = run._run_status_checker
    steps = [lambda: run._wl.remove_active_run(run), run._console_stop, *([checker.stop] if checker else [])]
    for step in (*steps, *(hook.call for hook in run._teardown_hooks)):
        with BestEffort("finishing a W&B run"):
            step()


def flush(run: Any) -> None:
    """A round trip, after which the service has all that this process has logged."""
    if hasattr(run._interface, "deliver_history_step"):
        run._interface.deliver_history_step().wait_or(timeout=_LONGEST_FLUSH)


def read_details(run: Any) -> dict[str, Any]:
    """What a process keeps of a run, beside what the service does."""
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
