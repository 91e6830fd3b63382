"""`wandb.run` is state of the process. Without it, `Trainer` quietly starts another run."""

from __future__ import annotations

import sys
from typing import Any

from colabguard.libraries.trackers.wandb import compat
from colabguard.libraries.trackers.wandb.adapters import find_run, running_id
from colabguard.transfer.process_settings import Setting


def _flush(_: Any) -> None:
    if running_id(run := sys.modules["wandb"].run):
        compat.flush(run)


def _read_state(_: Any) -> dict[Any, Any]:
    if (name := running_id(run := sys.modules["wandb"].run)) is None:
        return {"run": None}
    return {"run": name} | {(name, key): value for key, value in compat.read_details(run).items()}


def _write_state(_: Any, key: Any, value: Any) -> None:
    """The service has heard of all this already."""
    run = sys.modules["wandb"].run
    if key == "run":
        if running_id(run):
            compat.let_go(run)
        compat.make_current(value and find_run(value))
    else:
        compat.write_detail(run, key[1], value)


SETTINGS = {"wandb": Setting("The W&B run", "wandb.sdk.wandb_run", _read_state, _write_state, flush=_flush)}
