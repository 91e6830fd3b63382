"""Child process: carry out one command after another, and answer each with events."""

from __future__ import annotations

import dataclasses
import gc
import os
import pickle
import threading
import traceback
from types import FrameType
from typing import Any

from colabguard.child import frames
from colabguard.child.cell import WatchedCell
from colabguard.child.kernel import crash_handlers, output
from colabguard.child.kernel.freshness import ImportFreshness
from colabguard.child.kernel.memory_holders import survey
from colabguard.child.kernel.raised import summarise
from colabguard.child.kernel.secrets import SecretSpotter
from colabguard.child.kernel.shell import Execution, Halt, Shell
from colabguard.child.kernel.signals import Signals, wait_to_be_killed
from colabguard.child.preload import Preloader
from colabguard.child.steps.loop_variables import forget_sources
from colabguard.child.variables import CopiedVariables, Variables
from colabguard.log import BestEffort, log, log_to, take_fault_notes
from colabguard.model.commands import Command, RunCell, WarmUp
from colabguard.model.errors import CannotCross, GuardError, describe
from colabguard.model.events import (
    Accepted,
    Done,
    Ended,
    Faulted,
    Logged,
    Refused,
    Running,
    Surveyed,
    TracebackHeld,
    WarmedUp,
    Warned,
)
from colabguard.model.findings import Ending
from colabguard.model.report import Op
from colabguard.rundir import ring
from colabguard.rundir.channel import Sender
from colabguard.rundir.childdir import ChildDir, map_file
from colabguard.rundir.scoreboard import Scoreboard
from colabguard.transfer import process_settings
from colabguard.transfer.buffers.devices import device_failure, device_support, devices_in_use
from colabguard.transfer.graph import locations
from colabguard.transfer.namespace import bulk_work
from colabguard.transfer.receive import import_quietly


class Runner:
    """The child's side of the protocol in model/commands.py and model/events.py."""

    def __init__(self, kernel: Any, folder: ChildDir, sender: Sender) -> None:
        self._kernel, self._send, self._pid = kernel, sender.event, os.getpid()
        self._ring, self._board = map_file(folder.ring), Scoreboard(map_file(folder.board))
        self._shell = Shell(kernel, on_traceback=lambda: sender.event(TracebackHeld()))
        self._variables: Variables = CopiedVariables(kernel.shell.user_ns, self._board)
        self._preloader = Preloader(self._ring, folder.path, sender.event)
        self._signals = Signals(self._board, self._survey)
        self._secrets = SecretSpotter(sender, self._variables.namespace.globals)
        self._freshness = ImportFreshness()
        self._own_threads: set[threading.Thread] = set()

    def warm_up(self, command: WarmUp, early: bytes) -> None:
        self._begin(command)
        self._preloader.unloadable |= command.unloadable
        with output.muted():
            process_settings.apply(pickle.loads(early), process_settings.EARLY, whole=True)
            with bulk_work():  # collections would take a sixth of the time
                self._preloader.load(command.blocking)
                import_quietly(command.imports)
        self._own_threads = set(threading.enumerate())
        gc.collect()
        gc.freeze()  # later collections skip all that the imports made
        self._send(WarmedUp(self._preloader.runtime()))

    async def run(self, command: RunCell, early: bytes, data: bytes) -> None:
        self._begin(command)
        try:
            problems = process_settings.apply(pickle.loads(early), process_settings.EARLY, whole=True)
            # After a failed import, a package that has been installed since may be the repair.
            any_install = bool(self._preloader.unloadable)
            if not self._freshness.is_stale(command.module_versions, any_install=any_install):
                await self._run(command, data, problems)
        except GuardError as error:
            self._send(Refused(str(error), isinstance(error, CannotCross)))
        except BaseException as error:
            log.exception("the cell could not be run")
            self._send(Faulted(describe(error), traceback.format_exc()[-4000:]))
        self._release()
        self._send(Done())
        self._freshness.note_imports()
        gc.collect()

    def _begin(self, command: Command) -> None:
        self._signals.ignore_interrupts()
        log_to((lambda text: self._send(Logged(text))) if command.logs else None)

    async def _run(self, command: RunCell, data: bytes, problems: list[str]) -> None:
        self._accept(command)
        self._board.phase = "send"
        edited = bool(self._freshness.notes(command.module_versions))
        for problem in problems + self._variables.prepare(command, data, modules_were_edited=edited):
            self._send(Warned(problem))
        training = self._preloader.framework.training(self._variables.namespace)
        cell = WatchedCell(command, self._variables, training, self._board, self._send)

        threads = set(threading.enumerate())
        self._send(Running(self._preloader.runtime()))
        with cell.watching(), self._signals.interruptible():
            self._board.phase = "run"
            execution = await self._shell.execute(command.cell, cell.program, command.allow_stdin)
        if os.getpid() != self._pid:  # a bare os.fork() in the cell ran on to here
            os._exit(0)
        if execution.error is None:
            cell.finish()

        ending = self._ending(execution)
        notes = (
            self._freshness.notes(command.module_versions) + _notes_on_threads(threads) + take_fault_notes()
        )
        self._send(Ended(ending, self._preloader.runtime(), notes, execution.payloads))
        if ending.device_error:  # freeing a tensor of a dead context may abort
            wait_to_be_killed()
        if not (command.replay or cell.health.has_stopped_the_cell):
            self._board.phase = "return"
            written = self._variables.commit(command, execution)
            self._send(dataclasses.replace(written, notes=take_fault_notes()))

    def _accept(self, command: RunCell) -> None:
        """Forget the last cell's evidence, and catch up with what the notebook has run since."""
        for registry in locations.registries():
            registry.start_cell()
        self._secrets.start_cell()
        self._board.clear()
        ring.forget_history(self._ring)
        crash_handlers.start_run(self._own_threads)
        self._send(Accepted())
        frames.register(command.sources, self._kernel.shell)
        forget_sources()
        with output.muted():
            self._preloader.load(command.options.blocking)
            import_quietly(command.imports)

    def _ending(self, execution: Execution) -> Ending:
        error, device_error = execution.error, device_failure()
        if error is not None:
            self._secrets.look_at_traceback(error)
        if error is None or isinstance(error, Halt):
            return Ending(None, device_error)
        running: list[Op] = []
        with BestEffort("finding the ops that raised"):
            running = self._preloader.framework.failing_ops(error)
        summary = summarise(error, execution.traceback, running, can_read_values=device_error is None)
        return Ending(summary, device_error)

    def _release(self) -> None:
        self._shell.forget()
        threads = set(threading.enumerate()) - self._own_threads
        self._variables.release(threads_run_on=any(map(frames.runs_users_code, threads)))
        if devices_in_use():
            gc.collect()
            for devices in device_support():
                devices.release()

    def _survey(self, frame: FrameType | None) -> None:
        self._send(Surveyed(survey(frame, self._variables.buffers_from_before())))


def _notes_on_threads(before: set[threading.Thread]) -> list[str]:
    started = [
        thread.name for thread in set(threading.enumerate()) - before if frames.runs_users_code(thread)
    ]
    return [
        f"Thread {name!r} still runs in the child; what it changes now does not come back."
        for name in started[:1]
    ]
