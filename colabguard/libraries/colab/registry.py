"""Colab's callbacks. The browser reaches only the notebook, so a cell's are registered there."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from colabguard.libraries.colab import compat
from colabguard.transfer.graph.locations import Registry


class Callbacks(Registry):
    """What a cell gives to `output.register_callback`."""

    kind = "callback"

    def __init__(self) -> None:
        self.entries = {}

    def start_cell(self) -> None:
        self.entries.clear()
        for name in compat.CALLBACK_MODULES:
            if hasattr(module := sys.modules.get(name), "register_callback"):
                vars(module)["register_callback"] = register_callback
        # Their button asks the notebook for a frame by a key that only this process would know.
        compat.disable_table_hints()

    def register(self, name: str, value: Any) -> None:
        importlib.import_module("google.colab.output").register_callback(name, value)


def register_callback(function_name: str, callback: Callable[..., object]) -> None:
    REGISTRY.entries[function_name] = callback


REGISTRY = Callbacks()
