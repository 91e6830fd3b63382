"""Colab's callbacks. The browser reaches only the notebook, so a cell's are registered there."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from colabguard.transfer.graph.locations import Registry

CALLBACK_MODULES = ("google.colab.output", "google.colab.output._js")  # each has `register_callback`
_TABLE_HINTS = ("google.colab._quickchart_hint_button", "google.colab._interactive_table_hint_button")


def disable_table_hints() -> None:
    for name in _TABLE_HINTS:
        if disable := getattr(sys.modules.get(name), "_disable_df_interactive_hint_formatter", None):
            disable()


class Callbacks(Registry):
    """The callbacks that a cell gives to `output.register_callback`."""

    kind = "callback"

    def __init__(self) -> None:
        self.entries = {}

    def start_cell(self) -> None:
        self.entries.clear()
        for name in CALLBACK_MODULES:
            module = sys.modules.get(name)
            if hasattr(module, "register_callback"):
                vars(module)["register_callback"] = register_callback
        # Their button asks the notebook for a frame by a key that only this process would know.
        disable_table_hints()

    def register(self, name: str, value: Any) -> None:
        importlib.import_module("google.colab.output").register_callback(name, value)


def register_callback(function_name: str, callback: Callable[..., object]) -> None:
    REGISTRY.entries[function_name] = callback


REGISTRY = Callbacks()
