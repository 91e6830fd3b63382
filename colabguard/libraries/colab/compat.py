"""Private names of google.colab."""

from __future__ import annotations

import sys

CALLBACK_MODULES = ("google.colab.output", "google.colab.output._js")  # each has `register_callback`
_TABLE_HINTS = ("google.colab._quickchart_hint_button", "google.colab._interactive_table_hint_button")


def disable_table_hints() -> None:
    for name in _TABLE_HINTS:
        if disable := getattr(sys.modules.get(name), "_disable_df_interactive_hint_formatter", None):
            disable()
