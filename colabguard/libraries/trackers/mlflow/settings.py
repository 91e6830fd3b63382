"""MLflow's active run and experiment, and its autologging.

They are state of the process. Without them, `log_metric` and `Trainer` quietly start another run.
"""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass, field
from typing import Any

from colabguard.libraries.trackers.mlflow import compat
from colabguard.transfer.process_settings import Setting


@dataclass
class _Runs:
    """The stack of active runs. Two are equal if they hold the same runs."""

    ids: list[str]
    runs: list[Any] = field(compare=False)


def _flush(fluent: Any) -> None:
    """A child may be replaced before its queue of metrics is empty."""
    if fluent.active_run():
        fluent.flush_async_logging()


def _read_state(_: Any) -> dict[str, Any]:
    values = {key: compat.read_global(key) for key in compat.GLOBALS}
    runs = list(values["runs"])
    return values | {"runs": _Runs([run.info.run_id for run in runs], runs)}


def _write_state(_: Any, key: str, value: Any) -> None:
    compat.write_global(key, list(value.runs) if key == "runs" else value)


def _autolog(_: Any, flavor: str, arguments: dict[str, Any]) -> None:
    mlflow = sys.modules["mlflow"]
    (mlflow if flavor == "mlflow" else importlib.import_module(f"mlflow.{flavor}")).autolog(**arguments)


SETTINGS = {
    "mlflow": Setting("The MLflow run", "mlflow.tracking.fluent", _read_state, _write_state, flush=_flush),
    "mlflow autolog": Setting("MLflow's autologging", compat.AUTOLOGGING, compat.autologged, _autolog),
}
