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
from colabguard.child.resume.agreement import AgreementCheck, PatchCheck, SequelRecorder
from colabguard.child.resume.resumption import Resumption
from colabguard.child.resume.settings import CellSettings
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
from colabguard.watch.scene.describe import describe_early
from colabguard.watch.steps import StepObserver
from colabguard.watch.watcher import Watcher

_DEATHS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGKILL)


class _Freeing(StepObserver):
    """Frees the gradients from before the cell, say, before their successors need the room."""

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
        """If there is a snapshot to resume from, this applies it."""
        self._variables = variables
        self._send = send
        board = watcher.board
        self.program = parse(command.cell.program)
        sites, scope = find_loops(self.program), variables.namespace.globals
        self._line = board.words[LINE : LINE + 1]
        replayed_step = command.replay.step if command.replay else None
        self._watch = watcher.watch_steps(variables.namespace, command.options.nan, replayed_step)
        self._training = training = self._watch.training
        self._steps = steps = self._watch.counter
        self.health = health = self._watch.health
        takes_snapshots = command.options.snapshots.enabled and bool(sites or is_risky(self.program))
        self._loops = loops = Loops(sites, scope, steps, self._line, remember=takes_snapshots)
        self._functions = Functions(self.program, scope, sites, loops.may_follow)
        self._check: AgreementCheck | None = None
        settings = (
            CellSettings(variables.namespace.secrets.vault) if takes_snapshots or command.resume else None
        )

        steps.add_observer(_Freeing(variables))
        if takes_snapshots and settings:
            steps.add_observer(sequel := SequelRecorder(steps, loops, training))
            steps.add_observer(
                Snapshots(
                    folder.current_run,
                    command,
                    variables,
                    steps,
                    sequel,
                    settings,
                    training,
                    health,
                    board,
                    send,
                )
            )
        self._replaying: AbstractContextManager[None] = contextlib.nullcontext()
        if (replay := command.replay) and (
            tracer := LineStop(replay, steps, board, send)
            if replay.goal == "debug"
            else training.tracer(replay, send)
        ):
            self._replaying = replaying = Replaying(command, replay, tracer, steps, health)
            steps.add_observer(replaying)
            loops.watch_items(replaying.at_item)

        if command.resume and settings:
            self._resume(command, Path(command.resume), sites, settings)
        else:
            instrument.instrument(self.program, sites, set())

    def _resume(self, command: RunCell, folder: Path, sites: list[LoopSite], settings: CellSettings) -> None:
        after_undo = not (command.replay and command.replay.own_snapshot)
        try:
            info, snapshot = read_info(folder), self._variables.load_snapshot(folder, after_undo=after_undo)
        except (OSError, ValueError, EOFError, AttributeError, ImportError) as error:
            raise GuardError(f"Cannot resume: the snapshot cannot be read ({describe(error)}).") from None
        for note in snapshot.notes:
            self._send(Warned(note))
        resumption = Resumption(snapshot, self._variables.namespace, settings)
        self._loops.seek(resumption.prepare(command.cell, self.program, sites, self._functions))
        self._steps.start_from(snapshot.extra["step"], snapshot.extra["kind"])
        if not command.replay:
            self._steps.add_observer(PatchCheck(info.patches))
            self._check = AgreementCheck(info, self._steps, self._loops, self._training, self._send)
            self._steps.add_observer(self._check)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the cell's code."""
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
        """After the cell's code has ended without an error."""
        with contextlib.suppress(Halt):
            self._steps.cell_ended()
        if self._check:
            self._check.conclude()
        if self._loops.seeking:
            self._send(
                Warned("The cell has ended without getting back into its loop, so nothing was resumed.")
            )

    def _statement_begins(self) -> None:
        with BestEffort("describing a line"), self._training.unrecorded():
            if scene := describe_early(sys._getframe(1)):
                self._send(Described(scene))

    def _command_ended(self, program: str) -> None:
        """A shell gives 128 and the signal's number."""
        code = self._variables.namespace.globals.get("_exit_code")
        if type(code) is int and (number := -code if code < 0 else code - 128) in _DEATHS:
            self._send(CommandDied(program, number))
