"""Child process: stop a replay just before the line that failed.

A step may pass that line many times, and only the last visit fails. So one replay counts the visits,
and a second stops at that one. A checksum of the line's plain values tells whether both went the same way.
"""

from __future__ import annotations

import ast
import dis
import itertools
import os
import sys
import zlib
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.child import frames
from colabguard.child.debugging.debugger import new_debugger
from colabguard.child.scene.variables import used_on
from colabguard.child.steps.counter import StepCounter
from colabguard.child.steps.framework import Hit, Tracer
from colabguard.compat.python import start_tracing, trace_opcodes
from colabguard.model.commands import Replay
from colabguard.model.events import Event, Paused, Warned
from colabguard.model.report import innermost_own
from colabguard.rundir.scoreboard import VISIT, VISIT_CHECKSUMS, Scoreboard

_MOST_CHECKED = 50_000  # visits in one step
_BINDING = ("STORE_", "UNPACK_", "EXTENDED_ARG")
_ANOTHER_WAY = (
    "This is not the pass that fails: the cell goes another way each time, as it does over a set of "
    "strings or with an unseeded generator."
)


def _bodies_on_one_line(code: CodeType) -> set[int]:
    """Where a loop has bound its item and goes on in the same line, of which Python tells no tracer."""
    instructions, found = list(dis.get_instructions(code)), set()
    line_starts = dict(dis.findlinestarts(code))
    for at, instruction in enumerate(instructions):
        if instruction.opname == "FOR_ITER":
            rest = itertools.dropwhile(lambda each: each.opname.startswith(_BINDING), instructions[at + 1 :])
            found.add(next(rest).offset)
    return found - line_starts.keys()


def _checksum(frame: FrameType) -> int:
    used = used_on(frame, frame.f_lineno)
    plain = [value for _, value in used if type(value) is str or (type(value) is int and abs(value) < 2**32)]
    return zlib.crc32(ascii(plain).encode()) % VISIT_CHECKSUMS


class LineStop(Tracer):
    """Watches the user's failing line, or else the library's: `trainer.train()` begins before its steps."""

    def __init__(
        self, replay: Replay, steps: StepCounter, board: Scoreboard, send: Callable[[Event], None]
    ) -> None:
        self._replay, self._steps, self._words, self._send = replay, steps, board.words, send
        self._own, self._deepest = innermost_own(replay.at), replay.at[-1]
        self._lines: dict[CodeType, dict[int, bool]] = {}  # those to watch, and whether each is the user's
        self._bodies: dict[CodeType, set[int]] = {}  # offsets that count as a visit, beside line starts
        self._visits, self._is_open = 0, False
        self._own_visited_in: list[object] = []  # the library's loop that was running then, or None

    def start(self) -> None:
        if not self._is_open:
            self._own_visited_in = []
            for frame in frames.outward():
                frame.f_trace = self._on_call(frame)
            start_tracing(self._on_call)

    def stop(self) -> None:
        if not self._is_open:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        if (code := frame.f_code) not in self._lines:
            places = [place for place in (self._deepest, self._own) if place]
            found = ((frames.line_in(code, place), place is self._own) for place in places)
            self._lines[code] = {line: is_own for line, is_own in found if line}
            self._bodies[code] = _bodies_on_one_line(code) if self._lines[code] else set()
        if not self._lines[code] or self._is_too_deep(frame):
            return None
        if self._bodies[code]:
            trace_opcodes(frame, self._on_line)
        return self._on_line

    def _is_too_deep(self, frame: FrameType) -> bool:
        """In a recursion, the calls below the one that failed had returned by then."""
        depth = sum(each.f_code is frame.f_code for each in frames.outward(frame))
        return depth > sum(frames.line_in(frame.f_code, place) is not None for place in self._replay.at)

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        is_own = self._lines[frame.f_code].get(frame.f_lineno)
        begins = event == "line" or (event == "opcode" and frame.f_lasti in self._bodies[frame.f_code])
        if not begins or is_own is None or self._is_open:
            return self._on_line
        self._visits += 1
        checksum = _checksum(frame) if is_own and self._visits <= _MOST_CHECKED else 0
        if is_own:
            self._own_visited_in = [self._steps.library]
        if is_own or self._own_visited_in != [self._steps.library]:
            self._words[VISIT] = self._visits * VISIT_CHECKSUMS + checksum
        if self._visits != self._replay.visit:
            return self._on_line
        if checksum != self._replay.visit_checksum:
            self._send(Warned(_ANOTHER_WAY))
        return self._open(frame)

    def _open(self, frame: FrameType) -> Any:
        self._is_open, debugger = True, new_debugger(get_ipython(), self._replay.modules)
        frame.f_trace_opcodes = False
        dispatch = debugger.trace_dispatch

        def dispatch_until_quit(*args: Any) -> Any:
            try:
                return dispatch(*args)
            finally:
                if debugger.quitting:  # an exception would run the cell's `finally`, which may save a file
                    os._exit(0)

        debugger.trace_dispatch = dispatch_until_quit
        self._send(Paused())
        debugger.set_trace(frame)
        debugger.set_step()
        return debugger.trace_dispatch(frame, "line", None)

    def at_cell(self, program: str) -> None: ...
    def at_pass(self, loop: ast.For | ast.While, item: object) -> None: ...
    def explain(self, hit: Hit) -> None: ...
