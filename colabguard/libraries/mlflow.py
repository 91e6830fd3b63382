"""MLflow: its active run and experiment, and its autologging.

They are state of the process. Without them, `log_metric` and `Trainer` quietly start another run.
"""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass, field
from typing import Any

from colabguard.transfer.process_settings import Setting

GLOBALS = {
    "tracking": ("mlflow.tracking._tracking_service.utils", "_tracking_uri"),
    "registry": ("mlflow.tracking._model_registry.utils", "_registry_uri"),
    "experiment": ("mlflow.tracking.fluent", "_active_experiment_id"),
    "last run": ("mlflow.tracking.fluent", "_last_active_run_id"),
    "runs": ("mlflow.tracking.fluent", "_active_run_stack"),
}


AUTOLOGGING = "mlflow.utils.autologging_utils"


def autologged(module: Any) -> dict[str, dict[str, Any]]:
    """Return the arguments of each `autolog` that the user has called, by flavor. "mlflow" is for all."""
    return {
        flavor: dict(arguments)
        for flavor, arguments in sorted(
            module.AUTOLOGGING_INTEGRATIONS.items(), key=lambda each: each[0] != "mlflow"
        )
        if not arguments.get("globally_configured")
    }


def _is_thread_local(value: object) -> bool:
    """Return whether a global has a value for each thread, as some do in newer versions of MLflow."""
    return type(value).__name__ == "ThreadLocalVariable"


def read_global(key: str) -> Any:
    module, name = GLOBALS[key]
    value = getattr(importlib.import_module(module), name)
    return value.get() if _is_thread_local(value) else value


def write_global(key: str, value: Any) -> None:
    module, name = GLOBALS[key]
    holder = getattr(sys.modules[module], name)
    if _is_thread_local(holder):
        holder.set(value)
    else:
        setattr(sys.modules[module], name, value)


@dataclass
class _Runs:
    """The stack of active runs. Two are equal if they hold the same runs."""

    ids: list[str]
    runs: list[Any] = field(compare=False)


def _flush(fluent: Any) -> None:
    """Send the active run's queued metrics, as a child may be replaced before its queue is empty."""
    if fluent.active_run():
        fluent.flush_async_logging()


def _read_state(_: Any) -> dict[str, Any]:
    values = {key: read_global(key) for key in GLOBALS}
    runs = list(values["runs"])
    return values | {"runs": _Runs([run.info.run_id for run in runs], runs)}


def _write_state(_: Any, key: str, value: Any) -> None:
    write_global(key, list(value.runs) if key == "runs" else value)


def _autolog(_: Any, flavor: str, arguments: dict[str, Any]) -> None:
    mlflow = sys.modules["mlflow"]
    (mlflow if flavor == "mlflow" else importlib.import_module(f"mlflow.{flavor}")).autolog(**arguments)


SETTINGS = {
    "mlflow": Setting("The MLflow run", "mlflow.tracking.fluent", _read_state, _write_state, flush=_flush),
    "mlflow autolog": Setting("MLflow's autologging", AUTOLOGGING, autologged, _autolog),
}
