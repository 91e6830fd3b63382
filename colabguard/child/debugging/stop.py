"""Child process: stop a replay just before the line that failed.

A step may pass that line many times, and only the last visit fails. So one replay counts the visits,
and a second stops at that one.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.child import frames
from colabguard.child.debugging.debugger import new_debugger
from colabguard.child.kernel.shell import Halt
from colabguard.child.steps.counter import StepCounter
from colabguard.child.steps.framework import Hit, Tracer
from colabguard.model.commands import Replay
from colabguard.model.events import Event, Paused
from colabguard.model.report import innermost_own
from colabguard.rundir.scoreboard import VISIT, Scoreboard


class LineStop(Tracer):
    """Watches the user's failing line, or else the library's: `trainer.train()` begins before its steps."""

    def __init__(
        self, replay: Replay, steps: StepCounter, board: Scoreboard, send: Callable[[Event], None]
    ) -> None:
        self._wanted, self._steps, self._words, self._send = replay.visit, steps, board.words, send
        self._own, self._deepest = innermost_own(replay.at), replay.at[-1]
        self._lines: dict[CodeType, dict[int, bool]] = {}  # those to watch, and whether each is the user's
        self._visits, self._is_open = 0, False
        self._own_visited_in: list[object] = []  # the library's loop that was running then, or None

    def start(self) -> None:
        if not self._is_open:
            self._own_visited_in = []
            for frame in frames.outward():
                frame.f_trace = self._on_call(frame)
            sys.settrace(self._on_call)

    def stop(self) -> None:
        if not self._is_open:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        if (code := frame.f_code) not in self._lines:
            places = [place for place in (self._deepest, self._own) if place]
            found = ((frames.line_in(code, place), place is self._own) for place in places)
            self._lines[code] = {line: is_own for line, is_own in found if line}
        return self._on_line if self._lines[code] else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        is_own = self._lines[frame.f_code].get(frame.f_lineno)
        if event != "line" or is_own is None or self._is_open:
            return self._on_line
        self._visits += 1
        if is_own:
            self._own_visited_in = [self._steps.library]
        if is_own or self._own_visited_in != [self._steps.library]:
            self._words[VISIT] = self._visits
        return self._open(frame) if self._visits == self._wanted else self._on_line

    def _open(self, frame: FrameType) -> Any:
        self._is_open, debugger = True, new_debugger(get_ipython())
        dispatch = debugger.trace_dispatch

        def dispatch_until_quit(*args: Any) -> Any:
            try:
                return dispatch(*args)
            finally:
                if debugger.quitting:  # the cell could catch the debugger's own exception, and go on
                    raise Halt

        debugger.trace_dispatch = dispatch_until_quit
        self._send(Paused())
        debugger.set_trace(frame)
        debugger.set_step()
        return debugger.trace_dispatch(frame, "line", None)

    def at_cell(self, program: str) -> None: ...
    def at_pass(self, loop: ast.For | ast.While, item: object) -> None: ...
    def explain(self, hit: Hit) -> None: ...
