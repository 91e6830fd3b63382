"""MLflow's active run and experiment, for transfer/ambient.py.

They are state of the process. Without them, `log_metric` and `Trainer` quietly start another run.
"""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass, field
from typing import Any

_GLOBALS = {
    "tracking": ("mlflow.tracking._tracking_service.utils", "_tracking_uri"),
    "registry": ("mlflow.tracking._model_registry.utils", "_registry_uri"),
    "experiment": ("mlflow.tracking.fluent", "_active_experiment_id"),
    "last run": ("mlflow.tracking.fluent", "_last_active_run_id"),
    "runs": ("mlflow.tracking.fluent", "_active_run_stack"),
}


@dataclass
class _Runs:
    """The stack of active runs. Two are equal if they hold the same runs."""

    ids: list[str]
    runs: list[Any] = field(compare=False)


def _is_thread_local(value: object) -> bool:
    """Newer versions keep some of them for each thread."""
    return type(value).__name__ == "ThreadLocalVariable"


def flush(fluent: Any) -> None:
    """A child may be replaced before its queue of metrics is empty."""
    if fluent.active_run():
        fluent.flush_async_logging()


def read_state(_: Any) -> dict[str, Any]:
    values = {}
    for key, (module, name) in _GLOBALS.items():
        value = getattr(importlib.import_module(module), name)
        values[key] = value.get() if _is_thread_local(value) else value
    runs = list(values["runs"])
    return values | {"runs": _Runs([run.info.run_id for run in runs], runs)}


def write_state(_: Any, key: str, value: Any) -> None:
    module, name = _GLOBALS[key]
    value = list(value.runs) if key == "runs" else value
    if _is_thread_local(holder := getattr(sys.modules[module], name)):
        holder.set(value)
    else:
        setattr(sys.modules[module], name, value)
