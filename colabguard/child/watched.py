"""Child process: all that watches one cell as it runs, wired together."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from colabguard.child import frames, instrument, sweeps
from colabguard.child.loops import Loops
from colabguard.child.resume import Resumption
from colabguard.child.shell import Halt
from colabguard.child.snapshots import Snapshots
from colabguard.child.steps import Steps
from colabguard.model.errors import GuardError, describe
from colabguard.model.process import this_process
from colabguard.model.report import Step
from colabguard.model.request import NonFinite, Request
from colabguard.rundir import board as words
from colabguard.rundir.board import Board
from colabguard.rundir.channel import Sender
from colabguard.rundir.snapshots import read_info
from colabguard.transfer.adapters import device
from colabguard.transfer.buffers import Meter
from colabguard.transfer.names import parse
from colabguard.transfer.receive import Received
from colabguard.transfer.snapshot import read_snapshot

if TYPE_CHECKING:
    from colabguard.child.finite import Hit
    from colabguard.child.torch_hooks import TorchHooks
    from colabguard.child.training import Training


def board_meter(board: Board) -> Meter:
    def show(moved: int, total: int) -> None:
        board.words[words.MOVED], board.words[words.TO_MOVE] = moved, total

    return Meter(show)


class WatchedCell:
    def __init__(
        self, request: Request, received: Received, board: Board, sender: Sender, hooks: TorchHooks | None
    ) -> None:
        self.request, self.sender, self.hooks = request, sender, hooks
        self.site, self._board = received.site, board
        self.steps = Steps(board)
        self.nonfinite: NonFinite | None = None
        self.hit: Hit | None = None
        self._diverged_trial: object = None
        self._next_look = 0.0
        self._line = board.words[words.LINE : words.LINE + 1]
        self.loops = Loops(
            self.site.namespace, self.steps, self._line, remember=request.snapshots is not None
        )
        self.training: Training | None = None
        if hooks:
            from colabguard.child.finite import FiniteCheck
            from colabguard.child.training import Training

            self.training = Training(
                hooks, self.steps, FiniteCheck(self.site, hooks.recorder.may_be_nonfinite)
            )
            self.steps.examine = self._examine
        self.snapshots: Snapshots | None = None
        if request.snapshots:
            self.snapshots = Snapshots(
                Path(request.snapshots), request, received, self.steps, self.loops, board
            )
            self.snapshots.is_healthy, self.snapshots.quietly = self._is_healthy, self.unrecorded
            self.snapshots.meter, self.snapshots.warn = lambda: board_meter(board), self.warn
            self.steps.listeners.append(self.snapshots.after_step)
            self.loops.at_boundary = self.snapshots.at_boundary
        self._received = received

    def warn(self, text: str) -> None:
        """Tell the user now, and again in the report."""
        self.sender.event("warning", text)

    def unrecorded(self) -> contextlib.AbstractContextManager[Any]:
        return self.hooks.unrecorded() if self.hooks else contextlib.nullcontext()

    def prepare(self) -> ast.Module:
        """The instrumented program. With a snapshot to resume from, that is applied first."""
        tree = parse(self.request.cell.program)
        self.loops.sites = sites = instrument.find_loops(tree)
        if not self.request.resume:
            instrument.instrument(tree, sites, set())
            return tree
        folder, undo = Path(self.request.resume), self._received.extra
        if undo and not (self.request.replay and self.request.replay.own_snapshot):
            undo.apply(self.site)
        try:
            snapshot, info = read_snapshot(self.site, folder), read_info(folder)
        except (OSError, ValueError, EOFError, AttributeError, ImportError) as error:
            raise GuardError(f"Cannot resume: the snapshot cannot be read ({describe(error)}).") from None
        snapshot.apply(self.site)
        for note in snapshot.notes:
            self.warn(note)
        resumption = Resumption(snapshot.extra, self.site.namespace)
        keep = resumption.plan(tree, sites)
        instrument.instrument(tree, sites, keep)
        resumption.rewrite(tree.body, keep)
        step, kind = snapshot.extra["step"], snapshot.extra["kind"]
        resumption.start(self.loops, info.next_item, lambda: self._arrived(step, kind))
        self.steps.resume(step, kind)
        return tree

    def _arrived(self, step: Step, kind: int) -> None:
        self.steps.resume(step, kind)
        if self.snapshots:
            self.snapshots.resumed()
        for listener in self.steps.listeners:
            listener()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        vars(builtins).update({instrument.GUARD: self.loops, instrument.LINE: self._line})
        this_process.on_step = self._mark
        if self.hooks:
            self.hooks.training = self.training
            self.hooks.recorder.start_cell()
        try:
            yield
        finally:
            this_process.on_step = None
            del vars(builtins)[instrument.GUARD]
            if self.hooks and self.training:
                self.training.record_each_op()
                self.hooks.training = None
                self.hooks.recorder.end_cell()

    def _mark(self, metrics: dict[str, object]) -> None:
        with self.unrecorded():
            self.steps.mark(metrics)

    def _examine(self, variables: dict[str, float], stack: list[FrameType]) -> float | None:
        assert self.training is not None
        policy = self.request.options.nan
        with self.unrecorded():
            loss = self.training.take_loss()
            checks = policy != "off" and self.nonfinite is None
            if checks and (hit := self.training.finite.check(loss, frames.loop_items(stack))):
                self._found_nonfinite(hit, variables, stack)
            if time.monotonic() > self._next_look:
                self._next_look = time.monotonic() + 0.5
                self._board.words[words.DEVICE_MEMORY] = device.memory_in_use()
        if self.nonfinite and policy == "stop":
            raise Halt
        return loss

    def _found_nonfinite(self, hit: Hit, variables: dict[str, float], stack: list[FrameType]) -> None:
        assert self.training is not None
        step = str(Step(0, 0.0, variables))
        found = NonFinite(*hit[1:], step, self.steps.count, frames.current_stack())
        if trial := sweeps.current_trial(stack):
            self.training.finite.give_up_on_nonfinite()
            if trial != self._diverged_trial:
                self.warn(f"{trial[1]} diverged: {found}. The sweep goes on.")
            self._diverged_trial = trial
        else:
            self.hit, self.nonfinite = hit, found
            self.sender.event("nonfinite", dataclasses.asdict(found))

    def _is_healthy(self) -> bool:
        if self.training is None:
            return True
        unchecked = self.request.options.nan == "off"
        finite = self.training.finite
        if self.nonfinite or (unchecked and finite.check(None, ())):
            return False
        if self._diverged_trial and self._diverged_trial == sweeps.current_trial(list(frames.outward())):
            return False
        if not finite.optimizers_are_finite():  # of this, the user has heard nothing yet
            raise GuardError("an optimizer's state is not finite")
        return True
