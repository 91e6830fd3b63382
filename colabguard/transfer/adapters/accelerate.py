"""accelerate's state of the process, for transfer/ambient.py.

A new `Accelerator` takes its precision and device from the first one that the process made.
"""

from __future__ import annotations

from typing import Any


def read_state(module: Any) -> dict[str, Any]:
    return {name: dict(getattr(module, name)._shared_state) for name in ("PartialState", "AcceleratorState")}


def write_state(module: Any, name: str, values: dict[str, Any]) -> None:
    shared = getattr(module, name)._shared_state  # in place: it is each instance's `__dict__`
    shared.clear()
    shared.update(values)
