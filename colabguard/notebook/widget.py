"""Notebook process: the widget. Imported on first use, as anywidget changes Colab's widget manager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anywidget
from traitlets import Bool, List, Unicode

from colabguard.model.errors import GuardError
from colabguard.notebook.assets import asset

Button = Callable[[Callable[[str], None]], str]  # gets a way to show progress, and returns the result


class GuardWidget(anywidget.AnyWidget):
    """With `html`, the live view. With `report`, the buttons of the report that has that key."""

    _esm = asset("widget.js")
    _css = asset("widget.css")
    html = Unicode().tag(sync=True)
    report = Unicode().tag(sync=True)
    text = Unicode().tag(sync=True)
    actions = List(Unicode()).tag(sync=True)
    status = Unicode().tag(sync=True)
    busy = Bool().tag(sync=True)

    def listen(self, actions: dict[str, Button], on_moved: Callable[[], None]) -> None:
        def act(widget: object, content: Any, buffers: object) -> None:
            if content.get("moved"):
                on_moved()
            elif action := actions.get(str(content.get("action"))):
                self.busy = True
                try:
                    self.status = action(lambda text: setattr(self, "status", text))
                except (GuardError, KeyboardInterrupt) as error:
                    self.status = str(error) or "Interrupted."
                finally:
                    self.busy = False

        self.on_msg(act)

    def bundle(self) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}
