"""Child process: when to take snapshots, and which to keep."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colabguard.child import frames
from colabguard.child.instrument import LoopSite
from colabguard.child.resume import data_order
from colabguard.child.resume.resumption import what_resuming_needs
from colabguard.child.resume.support import resume_support
from colabguard.child.steps.counter import StepCounter
from colabguard.child.steps.framework import Training
from colabguard.child.steps.health import Health
from colabguard.child.steps.loops import Loops
from colabguard.child.steps.observers import StepObserver
from colabguard.child.variables.interface import Variables
from colabguard.log import log
from colabguard.model.commands import RunCell
from colabguard.model.errors import describe
from colabguard.model.events import Event, Warned
from colabguard.model.options import Options
from colabguard.model.position import Route
from colabguard.model.report import Step
from colabguard.model.units import size_text
from colabguard.rundir import snapshots
from colabguard.rundir.runs import Run
from colabguard.rundir.scoreboard import FAILED_SNAPSHOTS, SNAPSHOT_TIME, Scoreboard
from colabguard.transfer.buffers.store import Store

_REST = 60  # times a snapshot's cost, between two of them: that keeps the total under 2%
_SHORTEST_REST = 2.0
_LONGEST_REST = 3600.0  # a snapshot that was suspended or stalled only seems to be costly


class _Schedule:
    """When the next snapshot of one kind is due."""

    def __init__(self, options: Options, first_cost: float) -> None:
        self._cadence, self._count = options.snapshots, 0
        self.taken(0, first_cost)

    def taken(self, count: int, cost: float) -> None:
        self._count = count
        rest = min(max(_SHORTEST_REST, _REST * cost), _LONGEST_REST)
        self._time = time.monotonic() + (self._cadence.seconds or rest)

    def is_due(self, count: int) -> bool:
        if count < self._count:  # the count started again, at the first optimizer step
            self._count = 0
        if every := self._cadence.steps:
            return count // every > self._count // every
        return count > self._count and time.monotonic() >= self._time


class Snapshots(StepObserver):
    """Takes a cell's snapshots when they are due, and keeps the last two."""

    def __init__(
        self, run_link: Path, command: RunCell, variables: Variables, steps: StepCounter, loops: Loops,
        training: Training, health: Health, board: Scoreboard, send: Callable[[Event], None],
    ) -> None:  # fmt: skip
        self._link, self._options, self._program = run_link, command.options, command.cell.program
        self._variables, self._steps, self._loops = variables, steps, loops
        self._training, self._health, self._board, self._send = training, health, board, send
        self._serials = itertools.count(1)
        self._taking = threading.Lock()
        self._kept: list[snapshots.Snapshot] = []
        guess = variables.snapshot_cost()
        self._any, self._resumable = _Schedule(self._options, guess), _Schedule(self._options, guess)
        self._steps_in_pass, self._long_passes = 0, False

    @functools.cached_property
    def _folder(self) -> Path:
        """A cell under `%guard all` gets its run only once it has lasted a while."""
        return Run(self._link.resolve(strict=True)).snapshot_folder

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self._folder / snapshots.STORE)

    def after_step(self) -> None:
        """Wait for the end of the cell's pass if one is near: only there can the cell be resumed."""
        self._steps_in_pass += 1
        self._long_passes |= self._steps_in_pass > 1
        if (self._long_passes or not self._steps.loops) and self._any.is_due(self._steps.count):
            self._take(None)

    def after_pass(self) -> None:
        if self._steps_in_pass:
            self._long_passes, self._steps_in_pass = self._steps_in_pass > 1, 0
        if self._resumable.is_due(self._steps.count):
            self._take(self._loops.position())

    def after_resuming(self) -> None:
        for schedule in (self._any, self._resumable):
            schedule.taken(self._steps.count, 0.0)

    def _take(self, route: Route | None) -> None:
        if self._taking.acquire(blocking=False):  # else another thread of the cell is at it
            try:
                self._take_and_reschedule(route)
            finally:
                self._taking.release()

    def _take_and_reschedule(self, route: Route | None) -> None:
        started, self._board.phase = time.monotonic(), "snapshot"
        try:
            with self._training.unrecorded():
                if self._health.is_worth_a_snapshot():
                    self._write(route)
        except Exception as error:  # a full disk must not stop training
            log.warning("a snapshot failed", exc_info=True)
            self._board.words[FAILED_SNAPSHOTS] += 1
            if self._board.words[FAILED_SNAPSHOTS] == 1:
                self._send(Warned(f"A snapshot could not be written ({describe(error)})."))
        finally:
            with contextlib.suppress(OSError):
                snapshots.keep_only(self._folder, self._kept)
            self._board.phase = "run"
        cost = time.monotonic() - started
        self._any.taken(self._steps.count, cost)
        if route or not self._long_passes:
            self._resumable.taken(self._steps.count, cost)

    def _write(self, route: Route | None) -> None:
        partial = self._folder / "partial"
        for folder in (self._folder, partial):  # never their parents, as Drive may have been unmounted
            folder.mkdir(exist_ok=True, mode=0o700)
        variables = self._variables.namespace.variables()
        last, count = self._steps.last, self._steps.count
        step = last if last.count == count else Step(count)
        extra = {"route": route, "step": step, "kind": self._steps.kind}
        extra |= what_resuming_needs(self._program, variables)
        written = self._variables.write_snapshot(partial, self._store, extra, self._local_models())
        info = snapshots.SnapshotInfo(step, bool(route), *written)
        size = snapshots.disk_use(partial) + sum(
            (self._store.folder / name).stat().st_size for name in info.stored
        )
        if size > self._options.disk_limit:
            raise OSError(f"it takes {size_text(size)}, more than ColabGuard.disk_limit")
        newest = snapshots.commit(partial, next(self._serials), info)
        # A second one in case this is damaged. If this cannot be resumed, one that can is preferred.
        spares = self._kept if route else sorted(self._kept, key=lambda old: not old.info.resumable)
        self._kept = [newest, *spares[:1]] if 2 * size <= self._options.disk_limit else [newest]
        self._board.words[SNAPSHOT_TIME], self._board.words[FAILED_SNAPSHOTS] = int(time.time() * 1000), 0
        if route:
            self._loops.watch_items(self._note_item)

    def _note_item(self, site: LoopSite, item: object) -> bool:
        """By this, a resumed run knows whether it is getting the same data."""
        if not site.header or site.is_range or not site.trains:
            return False
        with self._training.unrecorded(), contextlib.suppress(OSError):
            if self._kept[0].info.resumable:
                snapshots.amend(self._kept[0], next_item={site.key: data_order.fingerprint(item)})
        return True

    def _local_models(self) -> dict[str, Any]:
        """Those that a function made for itself, as in `model = train()`. No variable leads to them."""
        variables = set(map(id, self._variables.namespace.variables().values()))
        found: dict[int, tuple[str, Any]] = {}
        for name, value in frames.users_locals().items():
            if id(value) not in variables and any(support.is_trained(value) for support in resume_support()):
                found.setdefault(id(value), (f"restored_{name}", value))
        return dict(found.values())
