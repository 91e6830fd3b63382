"""Child process: one cell, with all that watches it as it runs."""

from __future__ import annotations

import builtins
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from colabguard.child.debugger import LineStop
from colabguard.child.program import instrument
from colabguard.child.program.functions import Functions
from colabguard.child.resume import data_order
from colabguard.child.resume.agreement import AgreementCheck, NextStepsRecorder, PatchCheck
from colabguard.child.resume.resumption import CellSettings, Resumption
from colabguard.child.steps.loops import Loops
from colabguard.child.steps.replaying import Replaying
from colabguard.child.steps.snapshots import Snapshots
from colabguard.child.variables.interface import Variables
from colabguard.code.loops import LoopSite, find_loops, is_risky
from colabguard.code.names import parse
from colabguard.log import BestEffort
from colabguard.model.commands import RunCell
from colabguard.model.errors import GuardError, Halt, describe
from colabguard.model.events import CommandDied, Described, Event, Warned
from colabguard.rundir.process_dir import ChildDir
from colabguard.rundir.scoreboard import LINE
from colabguard.rundir.snapshots import read_info
from colabguard.transfer.snapshots.format import SnapshotWriter
from colabguard.watch.framework import Tracer
from colabguard.watch.scene.describe import describe_early
from colabguard.watch.steps import StepObserver
from colabguard.watch.watcher import Watcher

_DEATHS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGKILL)


class _Freeing(StepObserver):
    """An observer that frees abandoned tensors before a step computes.

    The gradients from before the cell, say, must go before their successors need the room.
    """

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def before_computing(self) -> None:
        self._variables.free_abandoned()


class WatchedCell:
    """A cell's instrumented program, with its step counter, its health check, and its snapshots or replay."""

    def __init__(
        self,
        command: RunCell,
        variables: Variables,
        watcher: Watcher,
        folder: ChildDir,
        send: Callable[[Event], None],
    ) -> None:
        """Instrument the cell. If there is a snapshot to resume from, this applies it."""
        self._command = command
        self._variables = variables
        self._board = watcher.board
        self._line = watcher.board.words[LINE : LINE + 1]
        self._send = send
        self._check: AgreementCheck | None = None

        replayed_step = command.replay.step if command.replay else None
        self._watch = watcher.watch_steps(variables.namespace, command.options.nan, replayed_step)
        self._training = self._watch.training
        self._steps = self._watch.counter
        self.health = self._watch.health
        self._steps.add_observer(_Freeing(variables))

        self.program = parse(command.cell.program)
        sites = find_loops(self.program)
        scope = variables.namespace.globals
        takes_snapshots = command.options.snapshots.enabled and bool(sites or is_risky(self.program))
        self._loops = Loops(sites, scope, self._steps, self._line, remember=takes_snapshots)
        self._functions = Functions(self.program, scope, sites, self._loops.may_follow)

        settings = (
            CellSettings(variables.namespace.secrets.vault) if takes_snapshots or command.resume else None
        )
        if takes_snapshots and settings and variables.snapshot_writer:
            self._take_snapshots(folder.current_run, variables.snapshot_writer, settings)
        self._replaying = self._trace_replay()
        if command.resume and settings:
            self._resume(command, Path(command.resume), sites, settings)
        else:
            instrument.instrument(self.program, sites, set())

    def _take_snapshots(self, run_link: Path, writer: SnapshotWriter, settings: CellSettings) -> None:
        next_steps = NextStepsRecorder(self._steps, self._loops.watch_items, self._training)
        snapshots = Snapshots(
            run_link,
            self._command,
            self._variables.namespace,
            writer,
            self._watch,
            next_steps,
            settings,
            self._board,
            self._send,
        )
        self._steps.add_observer(next_steps)
        self._steps.add_observer(snapshots)

    def _trace_replay(self) -> AbstractContextManager[None]:
        """Return the block within which a replay looks at the failing step. Other cells get an empty one."""
        if (replay := self._command.replay) is None:
            return contextlib.nullcontext()
        tracer: Tracer | None
        if replay.goal == "debug":
            tracer = LineStop(replay, self._steps, self._board, self._send)
        else:
            tracer = self._training.tracer(replay, self._send)
        if tracer is None:
            return contextlib.nullcontext()
        replaying = Replaying(self._command, replay, tracer, self._steps, self.health)
        self._steps.add_observer(replaying)
        self._loops.watch_items(replaying.at_item)
        return replaying

    def _resume(self, command: RunCell, folder: Path, sites: list[LoopSite], settings: CellSettings) -> None:
        after_undo = not (command.replay and command.replay.own_snapshot)
        try:
            info = read_info(folder)
            snapshot = self._variables.load_snapshot(folder, after_undo=after_undo)
        except (OSError, ValueError, EOFError, AttributeError, ImportError) as error:
            raise GuardError(f"Cannot resume: the snapshot cannot be read ({describe(error)}).") from None
        for note in snapshot.notes:
            self._send(Warned(note))
        resumption = Resumption(snapshot, self._variables.namespace, settings)
        self._loops.seeker = resumption.prepare(command.cell, self.program, sites, self._functions)
        self._steps.start_from(snapshot.state.step, snapshot.state.step_kind)
        if not command.replay:
            self._steps.add_observer(PatchCheck(info.patches))
            self._check = AgreementCheck(
                info, self._steps, self._loops.watch_items, self._training, self._send
            )
            self._steps.add_observer(self._check)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Return the block around the cell's code, within which its hooks are installed."""
        hooks = {
            instrument.GUARD: self._loops,
            instrument.BEGINS: self._statement_begins,
            instrument.COMMAND_ENDED: self._command_ended,
        }
        vars(builtins).update({**hooks, instrument.LINE: self._line})
        try:
            with self._functions, self._watch.active(), self._replaying:
                yield
        finally:
            for name in hooks:  # they would keep the cell's tensors alive
                del vars(builtins)[name]
            data_order.stop_skipping()

    def finish(self) -> None:
        """Count the last step and conclude the checks, once the cell's code has ended without an error."""
        with contextlib.suppress(Halt):
            self._steps.cell_ended()
        if self._check:
            self._check.conclude()
        if self._loops.seeker.is_active:
            self._send(
                Warned("The cell has ended without getting back into its loop, so nothing was resumed.")
            )

    def _statement_begins(self) -> None:
        with BestEffort("describing a line"), self._training.unrecorded():
            if scene := describe_early(sys._getframe(1)):
                self._send(Described(scene))

    def _command_ended(self, program: str) -> None:
        """Tell the notebook if a shell command has died of a signal.

        A shell then gives 128 plus the signal's number.
        """
        code = self._variables.namespace.globals.get("_exit_code")
        if type(code) is int and (number := -code if code < 0 else code - 128) in _DEATHS:
            self._send(CommandDied(program, number))
