"""Notebook process: one output that shows a run's progress, and in the end its report."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import sys
import time
import uuid
from typing import TYPE_CHECKING, Any, Literal

import psutil

from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.notebook.assets import styled
from colabguard.notebook.config import ColabGuard
from colabguard.notebook.front_end import is_hosted
from colabguard.render.html import progress_html, report_html
from colabguard.render.text import progress_text

if TYPE_CHECKING:
    from colabguard.notebook.widget import Button, GuardWidget

Style = Literal["widget", "html", "text"]
_PATIENCE = {"start": 30.0}  # the first start builds the recorder, which is no news
_USUAL_PATIENCE, _TEXT_EVERY = 2.0, 30.0


def _style_for(shell: Any, wanted: str) -> Style:
    if getattr(shell, "kernel", None) is None or wanted == "text":
        return "text"
    if wanted == "auto":
        return "html" if is_hosted(shell) or _widget_is_newer_than_page() else "widget"
    return "html" if wanted == "html" else "widget"


@functools.cache
def _widget_is_newer_than_page() -> bool:
    """A page that was open during `!pip install` lacks anywidget's half, and would show only an error."""
    spec = importlib.util.find_spec("anywidget")
    return not (spec and spec.origin) or os.stat(spec.origin).st_ctime > psutil.Process().create_time()


class View:
    """One output of a cell, in the richest style that the front end can show."""

    def __init__(self, shell: Any, style: Style, *, replay: bool = False) -> None:
        self._shell, self._style, self._replay = shell, style, replay
        self._id: str | None = None
        self._key = uuid.uuid4().hex  # by which the buttons find their report on the page
        self._live: GuardWidget | None = None
        self._tools: GuardWidget | None = None
        self._quiet_until = 0.0
        self.was_shown = self._noticed = False
        self.is_last = True  # no output has come after it

    def cleared(self) -> None:
        """The cell wiped its output, and may go on doing so."""
        self._close_live()
        self._id, self._quiet_until = None, time.monotonic() + _USUAL_PATIENCE

    def progress(self, progress: Progress) -> None:
        early = self._id is None and progress.seconds < _PATIENCE.get(progress.phase, _USUAL_PATIENCE)
        if (early and not (progress.notice or self._replay)) or time.monotonic() < self._quiet_until:
            return
        self.was_shown = True
        progress = dataclasses.replace(progress, replay=self._replay)
        text, html = progress_text(progress), progress_html(progress)
        if self._style == "text":
            self._quiet_until = time.monotonic() + _TEXT_EVERY
            print(text, file=sys.stderr, flush=True)
        elif self._live:
            self._live.html = html
            if bool(progress.notice) != self._noticed:  # for a front end that has no widgets
                self._publish({"text/plain": text, "text/html": styled(html), **self._live.bundle()})
        else:
            self._live = self._widget(html=html)
            self._publish(
                {"text/plain": text, "text/html": styled(html), **(self._live.bundle() if self._live else {})}
            )
        self._noticed = bool(progress.notice)

    def report(self, report: Report) -> None:
        """A failure is shown at the end of the output, where the reader looks."""
        if self._style == "text":
            print(report, flush=True)
            return
        if self._id and not self.is_last and report.kind != "ok" and not self._tools:
            self.dismiss()
        self._publish({"text/plain": str(report), "text/html": styled(report_html(report, self._key))})
        self._close_live()
        if self._tools:
            self._tools.text = str(report)

    def offer(self, report: Report, actions: dict[str, Button]) -> None:
        """Buttons. Their output is emptied once they have moved into the report: it must not be saved."""
        self._tools = self._widget(report=self._key, text=str(report), actions=list(actions))
        if self._tools:
            publish = functools.partial(self._shell.display_pub.publish, transient={"display_id": self._key})
            self._tools.listen(actions, on_moved=lambda: publish({"text/plain": ""}, update=True))
            publish({"text/plain": "", **self._tools.bundle()})

    def dismiss(self) -> None:
        if self._id:
            self._publish({"text/plain": ""})
        self._close_live()
        self._id = None

    def _widget(self, **state: object) -> GuardWidget | None:
        if self._style != "widget":
            return None
        try:
            from colabguard.notebook.widget import GuardWidget
        except ImportError:
            return None
        return GuardWidget(**state)

    def _close_live(self) -> None:
        live, self._live = self._live, None
        if live:
            live.close()
            live.layout.close()

    def _publish(self, data: dict[str, Any]) -> None:
        update = self._id is not None
        if not update:
            self._id, self.is_last = uuid.uuid4().hex, True
        self._shell.display_pub.publish(data, transient={"display_id": self._id}, update=update)


class Views:
    """Makes views in the style that is configured at the time."""

    def __init__(self, shell: Any, config: ColabGuard) -> None:
        self._shell, self._config = shell, config

    def new(self, *, replay: bool = False) -> View:
        return View(self._shell, _style_for(self._shell, str(self._config.view)), replay=replay)
