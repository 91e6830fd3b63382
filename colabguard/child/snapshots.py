"""Child process: when to take snapshots, and which to keep."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colabguard.child import drawing, frames
from colabguard.child.instrument import LoopSite
from colabguard.child.loops import Loops
from colabguard.child.resume import what_resuming_needs
from colabguard.child.steps import Steps
from colabguard.model.errors import describe
from colabguard.model.options import Options
from colabguard.model.report import Step
from colabguard.model.request import Request
from colabguard.model.units import MIB, size_text
from colabguard.rundir import snapshots
from colabguard.rundir.board import FAILED_SNAPSHOTS, SNAPSHOT_TIME, Board
from colabguard.transfer.baseline import Baseline
from colabguard.transfer.buffers import Meter
from colabguard.transfer.receive import Received
from colabguard.transfer.snapshot import Snapshotter
from colabguard.transfer.store import Store

_REST = 60  # times a snapshot's cost, between two of them: that keeps the total under 2%
_SHORTEST_REST = 2.0
_LONGEST_REST = 3600.0  # a snapshot that was suspended or stalled only seems to be costly
_TRAINED = (("torch.nn", "Module"), ("torch.optim", "Optimizer"))


def _guess_cost(baseline: Baseline) -> float:
    """In seconds, for the first snapshot. Most large buffers turn out to be data that is only read."""
    size = sum(span.size for span in baseline.inbox.spans)
    return 0.02 + 1e-5 * len(baseline.objects) + min(1.0, size / (500 * MIB))


class _Schedule:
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


class Snapshots:
    def __init__(
        self, folder: Path, request: Request, received: Received, steps: Steps, loops: Loops, board: Board
    ) -> None:
        self._folder, self._options, self._program = folder, request.options, request.cell.program
        self._steps, self._loops, self._board = steps, loops, board
        self._received, self._snapshotter = received, Snapshotter(received)
        self._store, self._serials = Store(folder / snapshots.STORE), itertools.count(1)
        self._taking = threading.Lock()
        self._kept: list[snapshots.Snapshot] = []
        guess = _guess_cost(received.baseline)
        self._any, self._resumable = _Schedule(self._options, guess), _Schedule(self._options, guess)
        self._steps_in_pass, self._long_passes = 0, False
        self.is_healthy: Callable[[], bool] = lambda: True
        self.quietly: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.meter: Callable[[], Meter] = Meter
        self.warn: Callable[[str], None] = lambda text: None

    def after_step(self) -> None:
        """Wait for the end of the cell's pass if one is near: only there can the cell be resumed."""
        self._steps_in_pass += 1
        self._long_passes |= self._steps_in_pass > 1
        if (self._long_passes or not self._steps.loops) and self._any.is_due(self._steps.count):
            self._take(None)

    def at_boundary(self) -> None:
        if self._steps_in_pass:
            self._long_passes, self._steps_in_pass = self._steps_in_pass > 1, 0
        if self._resumable.is_due(self._steps.count):
            self._take(self._loops.position())

    def resumed(self) -> None:
        for schedule in (self._any, self._resumable):
            schedule.taken(self._steps.count, 0.0)

    def _take(self, route: Any) -> None:
        if self._taking.acquire(blocking=False):  # else another thread of the cell is at it
            try:
                self._take_and_reschedule(route)
            finally:
                self._taking.release()

    def _take_and_reschedule(self, route: Any) -> None:
        started, self._board.phase = time.monotonic(), "snapshot"
        try:
            with self.quietly():
                if self.is_healthy():
                    self._write(route)
        except Exception as error:  # a full disk must not stop training
            self._board.words[FAILED_SNAPSHOTS] += 1
            if self._board.words[FAILED_SNAPSHOTS] == 1:
                self.warn(f"A snapshot could not be written ({describe(error)}).")
        finally:
            with contextlib.suppress(OSError):
                snapshots.keep_only(self._folder, self._kept)
            self._board.phase = "run"
        cost = time.monotonic() - started
        self._any.taken(self._steps.count, cost)
        if route or not self._long_passes:
            self._resumable.taken(self._steps.count, cost)

    def _write(self, route: Any) -> None:
        partial = self._folder / "partial"
        for folder in (self._folder, partial):  # never their parents, as Drive may have been unmounted
            folder.mkdir(exist_ok=True, mode=0o700)
        variables = self._received.site.variables()
        last, count = self._steps.last, self._steps.count
        step = last if last.count == count else Step(count)
        extra = {"route": route, "step": step, "kind": self._steps.kind}
        extra |= what_resuming_needs(self._program, variables)
        written = self._snapshotter.write(partial, self._store, extra, self._local_models(), self.meter())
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
            self._loops.next_item = self._note_item

    def _note_item(self, site: LoopSite, item: object) -> bool:
        """By this, a resumed run knows whether it is getting the same data."""
        if site.is_range or not site.trains:
            return False
        with self.quietly(), contextlib.suppress(OSError):
            if self._kept[0].info.resumable:
                snapshots.amend(self._kept[0], {site.key: drawing.fingerprint(item)})
        return True

    def _local_models(self) -> dict[str, Any]:
        """Those that a function made for itself, as in `model = train()`. No variable leads to them."""
        variables = set(map(id, self._received.site.variables().values()))
        found: dict[int, tuple[str, Any]] = {}
        for name, value in frames.users_locals().items():
            known = id(value) in variables or id(value) in self._received.baseline.numbers
            if not known and any(drawing.is_a(value, *kind) for kind in _TRAINED):
                found.setdefault(id(value), (f"restored_{name}", value))
        return dict(found.values())
