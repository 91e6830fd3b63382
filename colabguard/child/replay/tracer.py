"""Child process: let a replay run at full speed up to the failing step, and trace that one."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch

from colabguard.child import instrument
from colabguard.child.loops import Loop
from colabguard.child.replay.capture import Capture
from colabguard.child.replay.lines import Lines
from colabguard.child.replay.nans import NanTracker
from colabguard.child.replay.on_cpu import CpuFirst
from colabguard.child.shell import Halt
from colabguard.child.watched import WatchedCell
from colabguard.model.request import Finding, Replay
from colabguard.transfer.names import parse


class Tracer:
    """Made before the cell is prepared, while the variables are as they were sent."""

    def __init__(self, cell: WatchedCell, replay: Replay) -> None:
        self._cell, self._replay = cell, replay
        self._tracing: contextlib.ExitStack | None = None
        self._lines = Lines()
        self._nans = NanTracker(self._lines) if replay.goal == "nonfinite" else None
        self._capture = Capture(replay, cell.site.namespace) if replay.goal == "capture" else None
        self._stepping: Loop | None = None
        self._passes: set[str] = set()
        # The cell's own loops get instrumented, and a script needs them as they were written.
        self._originals = {site.key: site for site in instrument.find_loops(parse(cell.request.cell.program))}
        if self._capture and not (cell.request.resume and not replay.own_snapshot):
            self._capture.cell(cell.request.cell.program)

    def __enter__(self) -> None:
        cell = self._cell
        cell.steps.listeners.append(self._after_step)
        cell.loops.at_pass = self._at_pass
        if cell.training:
            cell.training.on_module, cell.training.on_backward = self._on_module, self._on_backward
        if self._replay.step == 0:
            self._start()

    def __exit__(self, *_: object) -> None:
        traced = self._tracing is not None
        self._stop()
        if self._nans and traced and (hit := self._cell.hit):
            self._tell(self._nans.finding(hit.name, hit.tensor.detach()))

    def _after_step(self) -> None:
        steps = self._cell.steps
        self._stepping = steps.loops[-1] if steps.loops else None
        if steps.count == self._replay.step:
            self._start()
        elif steps.count > self._replay.step and steps.has_optimizer:
            raise Halt
        elif self._replay.step:  # a lesser kind of step: the count may yet start again
            self._stop()

    def _start(self) -> None:
        if self._tracing is not None:
            return
        self._tracing = stack = contextlib.ExitStack()
        self._passes.clear()
        self._cell.sender.event("tracing")
        if self._capture:
            stack.enter_context(self._capture)
        stack.enter_context(self._lines)
        if mode := self._nans or (CpuFirst(self._tell) if self._replay.goal == "cpu" else None):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(mode)

    def _stop(self) -> None:
        stack, self._tracing = self._tracing, None
        if stack:
            stack.close()

    def _at_pass(self, loop: Loop, item: Any) -> None:
        key = loop.site.key
        trains = key == self._stepping.site.key if self._stepping else key not in self._passes
        if self._capture and self._tracing and trains:
            self._passes.add(key)
            self._capture.step(dataclasses.replace(loop, site=self._originals[key]), item)

    def _on_module(self, module: Any, args: Any, kwargs: Any) -> None:
        if self._tracing and self._nans:
            self._nans.enters_model((args, kwargs))
        elif self._tracing and self._capture:
            self._capture.module(module, args, kwargs)

    def _on_backward(self) -> None:
        if self._tracing:
            self._cell.sender.event("lines", self._lines.table())

    def _tell(self, finding: Finding | None) -> None:
        self._cell.sender.event("finding", finding and dataclasses.asdict(finding))
