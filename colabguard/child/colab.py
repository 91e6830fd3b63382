"""Child process: Colab's callbacks. The browser reaches only the notebook, so they are registered there."""

from __future__ import annotations

import sys
from collections.abc import Callable

from colabguard.transfer.places import colab_callbacks

# Their button asks the notebook for a frame by a key that only this process would know.
_TABLE_HINTS = ("google.colab._quickchart_hint_button", "google.colab._interactive_table_hint_button")


def register_callback(function_name: str, callback: Callable[..., object]) -> None:
    colab_callbacks[function_name] = callback


def collect_callbacks() -> None:
    """Before each cell. What it registers goes back with its results."""
    colab_callbacks.clear()
    for name in ("google.colab.output", "google.colab.output._js"):
        if hasattr(module := sys.modules.get(name), "register_callback"):
            vars(module)["register_callback"] = register_callback
    for name in _TABLE_HINTS:
        if disable := getattr(sys.modules.get(name), "_disable_df_interactive_hint_formatter", None):
            disable()
