"""Notebook process: a report's buttons from core ipywidgets, which Colab needs no other manager for."""

from __future__ import annotations

from html import escape
from typing import Any

import ipywidgets

from colabguard.notebook.buttons import Buttons


def as_controls(buttons: Buttons) -> Any:
    status = ipywidgets.HTML()

    def say(text: str) -> None:
        # As HTML, since a Label would hand `$` to MathJax.
        status.value = (
            f'<div role="status" style="white-space: pre-wrap; line-height: 1.5">{escape(text)}</div>'
        )

    row = [ipywidgets.Button(description=name, layout={"width": "auto"}) for name in buttons.names]
    for button in row:
        button.on_click(lambda clicked: buttons.click(clicked.description, say))
    return ipywidgets.VBox([ipywidgets.HBox(row), status])
