"""Notebook process: follow one request to its end, stopping the child only when a limit says so."""

from __future__ import annotations

import dataclasses
import math
import signal
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import psutil

from colabguard.diagnosis.freezes import notice
from colabguard.model.evidence import Progress, Stall, Stop
from colabguard.model.options import Options
from colabguard.model.report import Op
from colabguard.rundir import board as words
from colabguard.rundir import ring
from colabguard.rundir.childdir import SURVEY_SIGNAL
from colabguard.rundir.homes import save_last_seen
from colabguard.rundir.runs import HEARTBEAT
from colabguard.supervisor import stacks
from colabguard.supervisor.child import Child
from colabguard.supervisor.clock import AwakeClock
from colabguard.supervisor.curves import Curves
from colabguard.supervisor.interrupts import Interrupts, handled_by
from colabguard.supervisor.limits import Limits
from colabguard.supervisor.memory import MemoryWatch
from colabguard.supervisor.slow_disks import in_background
from colabguard.supervisor.sources import Sources
from colabguard.supervisor.stalls import StallWatch, is_suspended
from colabguard.supervisor.transcript import Transcript

GRACE = 7.0  # from an interrupt to the kill
_TICK, _TIGHT_TICK, _REFRESH = 0.1, 0.02, 0.5
_LONGEST_SURVEY = 3.0
_MOST_WARNINGS = 20
_BUSY_TRANSFER = 30.0  # added to a time limit outside the cell's own code, while the child works


class Listener:
    """Where a run is shown. This one shows nothing."""

    def text(self, stream: str, text: str) -> None: ...
    def message(self, message: dict[str, Any]) -> None: ...
    def event(self, name: str, value: Any) -> None: ...
    def warning(self, text: str) -> None: ...
    def progress(self, progress: Progress) -> None: ...
    def tick(self, answer: Callable[[object], None]) -> None: ...

    def ask(self, prompt: str, password: bool) -> str:
        return "\x04"  # ipykernel raises EOFError for it


class Watch:
    def __init__(
        self, child: Child, options: Options, listener: Listener, sources: Sources, limits: Limits
    ) -> None:
        self.child, self.options, self._listener, self._sources = child, options, listener, sources
        self.pid = child.process.pid or 0
        self.events: dict[str, Any] = {}  # the last value of each
        self.warnings: list[str] = []
        self.transcript, self.curves = Transcript(listener.text), Curves(child.board)
        self._clock = AwakeClock()  # for limits; when to look next goes by the system's clock
        self.memory = MemoryWatch(limits, options.max_memory)
        self.stalls = StallWatch(child.ring, self.pid, self._clock)
        self.stop: Stop | None = None
        self.interrupted_late = False
        # As they were when the child was interrupted or stopped.
        self.stacks: stacks.Stacks | None = None
        self.stall: Stall | None = None
        self.running: list[Op] = []
        self.started = time.monotonic()
        self._stage_began = self._last_tick = self._clock.now()
        self._is_suspended = False
        self._family: list[psutil.Process] = []
        self._interrupts, self._forwarded = Interrupts(), 0
        self._kill_at, self._steps_at_interrupt, self._moved = math.inf, 0, 0
        self._next_tick, self._next_refresh = self.started + _TIGHT_TICK, self.started + _TICK
        self._next_heartbeat = self.started + 1
        self._heartbeat: futures.Future[None] | None = None

    @property
    def has_finished(self) -> bool:
        return not self.stop and ("done" in self.events or "changes" in self.events)

    @property
    def was_interrupted(self) -> bool:
        return self._interrupts.count > 0

    @property
    def device_is_dead(self) -> bool:
        return bool(self.events.get("ending", {}).get("device_error"))

    @property
    def _in_cell(self) -> bool:
        return "running" in self.events and "ending" not in self.events

    def follow(self, meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` is work for this process while the child takes in the variables."""
        with self._interrupts.held():
            if meanwhile:
                meanwhile()
            while not (self.has_finished or self.device_is_dead or self.stop or self.child.has_died):
                self._read(max(0.001, self._next_tick - time.monotonic()))
                if self._interrupts.count > self._forwarded and not self.has_finished:
                    self._interrupt()
                if time.monotonic() >= self._next_tick and not self.has_finished:
                    self._tick()
            if self.device_is_dead:
                self.child.process.kill()
            for _ in range(8):  # a subprocess may write for ever
                if not self._read(0):
                    break
            self.transcript.flush()
            if "accepted" in self.events:
                self.curves.update(256)
            if self._heartbeat:  # the report replaces its file
                futures.wait([self._heartbeat], _REFRESH)

    def _read(self, timeout: float) -> bool:
        items = list(self.child.read(timeout))
        for name, value in items:
            if isinstance(value, bytes):
                self.transcript.add(name, value)
            elif name == "message":
                self.transcript.flush()
                self._listener.message(value)
            elif name == "input":
                self._ask(value)
            elif name == "warning":
                if value not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
                    self.warnings.append(value)
                    self._listener.warning(value)
            else:
                self.events[name] = value
                self._listener.event(name, value)
                if name in ("accepted", "running", "ending"):
                    self._stage_began = self._clock.now()
                    self.stalls.restart()
                if name == "ending":  # it obeyed, and what it did is now worth waiting for
                    self._kill_at = math.inf
            self.stalls.last_output = self._clock.now()
        if timeout and items and all(isinstance(value, bytes) and len(value) < 4096 for _, value in items):
            time.sleep(0.002)  # waking for each print would cost the child more than printing does
        return bool(items)

    def _ask(self, request: dict[str, Any]) -> None:
        """Time spent waiting for the user counts against no limit."""
        began = self._clock.now()
        try:
            with handled_by(signal.default_int_handler):
                self.child.answer(self._listener.ask(request["prompt"], request.get("password", False)))
        except KeyboardInterrupt:
            self._interrupts.note()
        self._clock.set_back(began)
        self.stalls.restart()

    def _tick(self) -> None:
        now, board = time.monotonic(), self.child.board
        self._next_tick = now + (_TIGHT_TICK if self.memory.is_tight else _TICK)
        self.transcript.flush(_TICK)
        self._listener.tick(self.child.answer)
        accepted = "accepted" in self.events  # until then, the board is the last run's
        steps = board.words[words.GOOD_STEPS] if accepted else 0
        if accepted and board.words[words.MOVED] != self._moved:
            self._moved = board.words[words.MOVED]
            self.stalls.restart()
        # One that stays stopped after an interrupt is killed all the same.
        self._is_suspended = not self._forwarded and is_suspended(self.pid)
        if self._is_suspended:
            self._clock.set_back(self._last_tick)
        self._last_tick = self._clock.now()
        self.stalls.look(steps)
        if now >= self._next_refresh and accepted:
            self._next_refresh, self._family = now + _REFRESH, self.child.process.family()
            self.curves.update(32)
            self._listener.progress(self._progress())
        if now >= self._next_heartbeat and accepted and (self._heartbeat is None or self._heartbeat.done()):
            self._next_heartbeat = now + HEARTBEAT
            self._heartbeat = in_background(lambda: save_last_seen(str(self.child.folder.path)))
        pids = [process.pid for process in self._family] or [self.pid]
        if stop := self.memory.look(pids, steps) or self._overdue(self._last_tick, steps):
            self._stop(stop)

    def _overdue(self, now: float, steps: int) -> Stop | None:
        stalls = self.stalls
        if self._forwarded:
            stacks.thaw(self._family)  # one that was deep in Linux froze only after the first
        if now > self._kill_at:
            # A cell that caught the interrupt and left its loop may be saving or evaluating.
            caught = self.child.board.words[words.INTERRUPTS] and steps <= self._steps_at_interrupt + 1
            if not (caught and self._forwarded == 1 and now - max(stalls.last_op, stalls.last_output) < 2):
                return "interrupt"
        limits: list[tuple[Stop, float | None, float]] = [
            ("timeout", self.options.timeout, self._stage_began),
            ("step-timeout", self.options.step_timeout, stalls.since),
        ]
        for stop, limit, since in limits:
            if limit and "accepted" not in self.events:  # it is still freeing what the last cell left
                limit += _BUSY_TRANSFER
            if limit and not self._in_cell:  # importing and copying take what they take, unless they stall
                since = min(stalls.last_busy, stalls.since + _BUSY_TRANSFER)
            if limit and now - since > limit:
                return stop
        return None

    def _interrupt(self) -> None:
        self._forwarded = self._interrupts.count
        self.interrupted_late |= "ending" in self.events
        if "running" not in self.events:
            self._stop("interrupt")
            return
        self._kill_at = min(self._kill_at, self._clock.now() + GRACE)
        if self._clock.now() - self.stalls.since > 2 and not self.stalls.summary().stepping:
            self._look(stuck=True)
        self._steps_at_interrupt = self.child.board.words[words.GOOD_STEPS]
        self.child.process.send_signal(signal.SIGINT, group=True)
        stacks.thaw(self._family)

    def _look(self, *, stuck: bool) -> None:
        self.running = ring.running(ring.read_lanes(self.child.ring))
        stall = self.stalls.summary()
        self._family = self.child.process.family()
        closely = stall if stuck and not stall.stepping else None
        self.stacks = stacks.of_the_living(self.child.folder, self.pid, self._family, self._sources, closely)
        self.stall = dataclasses.replace(stall, moving=self.stacks.moving)

    def _stop(self, stop: Stop) -> None:
        for_memory = stop in ("max-memory", "machine-memory")
        # With no step since the interrupt, the look that was taken then still holds.
        looked = self.stall is not None and self.stall.seconds < self._clock.now() - self.stalls.since
        if not (stop == "interrupt" and looked):
            self._look(stuck=not for_memory)
        if for_memory:
            # The survey halts the cell. Only if something else goes on allocating is there no time for it.
            runs_out, deadline = self.memory.still_runs_out(), time.monotonic() + _LONGEST_SURVEY
            self.child.process.send_signal(SURVEY_SIGNAL)
            self.child.process.send_signal(signal.SIGCONT)
            while not ("holders" in self.events or self.child.has_died or runs_out()):
                if time.monotonic() > deadline:
                    break
                self._read(0.01)
        if not self.child.has_died:
            self.stop = stop
            self.child.process.kill()

    def _progress(self) -> Progress:
        board, waiting = self.child.board, None
        if self._is_suspended:
            waiting = f"The child (pid {self.pid}) is suspended. Interrupt the cell to end the wait."
        elif self._in_cell and self.stalls.deserves_notice(self.options.notice_after):
            running = ring.running(ring.read_lanes(self.child.ring))
            waiting = notice(self.stalls.summary(), running, board.words[words.LINE])
        taken = board.words[words.SNAPSHOT_TIME]
        return Progress(
            seconds=self._clock.now() - self._stage_began,
            phase=board.phase,
            good_steps=board.words[words.GOOD_STEPS],
            last_step=self.curves.last,
            rate=None if waiting else self.curves.rate,
            curves=self.curves.points(),
            memory=self.memory.used,
            device_memory=board.words[words.DEVICE_MEMORY],
            snapshot_age=time.time() - taken / 1000 if taken else None,
            failed_snapshots=board.words[words.FAILED_SNAPSHOTS],
            moved=board.words[words.MOVED],
            to_move=board.words[words.TO_MOVE],
            notice=waiting,
        )
