"""Private names of MLflow: the globals that hold its state."""

from __future__ import annotations

import importlib
import sys
from typing import Any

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
    """Newer versions keep some of them for each thread."""
    return type(value).__name__ == "ThreadLocalVariable"


def read_global(key: str) -> Any:
    module, name = GLOBALS[key]
    value = getattr(importlib.import_module(module), name)
    return value.get() if _is_thread_local(value) else value


def write_global(key: str, value: Any) -> None:
    module, name = GLOBALS[key]
    if _is_thread_local(holder := getattr(sys.modules[module], name)):
        holder.set(value)
    else:
        setattr(sys.modules[module], name, value)
