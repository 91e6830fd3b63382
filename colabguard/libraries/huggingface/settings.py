"""accelerate's state of the process.

A new `Accelerator` takes its precision and device from the first one that the process made.
"""

from __future__ import annotations

from typing import Any

from colabguard.libraries.huggingface import compat
from colabguard.transfer.process_settings import Setting


def _read_state(module: Any) -> dict[str, Any]:
    names = "PartialState", "AcceleratorState"
    return {name: dict(compat.shared_state(getattr(module, name))) for name in names}


def _write_state(module: Any, name: str, values: dict[str, Any]) -> None:
    shared = compat.shared_state(getattr(module, name))
    shared.clear()
    shared.update(values)


SETTINGS = {"accelerate": Setting("The state of accelerate", "accelerate.state", _read_state, _write_state)}
