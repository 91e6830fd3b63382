"""Notebook process: `%guard debug`, and `%debug` after a guarded cell."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from colabguard.compat.jupyter import allows_stdin
from colabguard.model.errors import CellFailed, GuardError
from colabguard.model.events import Event, Message, Paused
from colabguard.model.evidence import Progress
from colabguard.notebook.guarded_cell import was_raised_in_child
from colabguard.notebook.relay import Relay
from colabguard.notebook.view import View, Views
from colabguard.supervisor.failure import Failure, LastFailure
from colabguard.supervisor.guard import CellRequest
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.replay.debugging import Debugging

_NO_FRAMES = (
    "colabguard: the frames of that guarded cell are gone, with its process or to give its memory back. "
    "`%guard debug` replays it, and stops just before the failing line."
)


class _DebuggerRelay(Relay):
    """A relay that shows a replay's progress until the debugger opens, and its output only from then on."""

    _is_open = False

    def event(self, event: Event) -> None:
        if isinstance(event, Paused):
            self._is_open = True
            self._view.dismiss()

    def progress(self, progress: Progress) -> None:
        if not self._is_open:
            self._view.progress(progress)

    def text(self, stream: str, text: str) -> None:
        if self._is_open:
            super().text(stream, text)

    def message(self, message: Message) -> None:
        if self._is_open:
            super().message(message)

    def warning(self, text: str) -> None:
        super().text("stdout", f"{text}\n")


@dataclass
class DebugCommands:
    """The commands `%guard debug` and `%debug`.

    From `install` to `remove`, this takes the place of the shell's own debugger.
    """

    shell: Any
    debugging: Debugging
    last_failure: LastFailure
    secrets: NotebookSecrets
    views: Views
    turn: AbstractContextManager[Any]
    _plain: Any = field(default=None, init=False)

    def install(self) -> None:
        self._plain = self.shell.debugger
        self.shell.debugger = self._instead_of_plain

    def remove(self) -> None:
        self.shell.debugger = self._plain

    def before_cell(self, info: Any) -> None:
        if "debug" not in (info.raw_cell or "").lower():
            with self.turn:
                self.debugging.free_the_device()

    def debug(self, rerun_commands: bool = False) -> None:
        failure = self.last_failure.get(rerun_commands=rerun_commands)
        has_frames = self.debugging.has_frames
        modules = {
            name: each.__name__ for name, each in self.shell.user_ns.items() if type(each) is ModuleType
        }
        with self._relay(failure, self.views.new(replay=not has_frames)) as relay:
            if has_frames:
                self.debugging.post_mortem(failure, modules, relay)
            else:
                self.debugging.replay(failure, modules, relay)

    def _instead_of_plain(self, force: bool = False) -> None:
        """Open the debugger in the child if the last exception is a guarded cell's, and the shell's if not.

        In this process, a guarded cell's exception has only our frames.
        """
        error = getattr(sys, "last_value", None)
        if not (was_raised_in_child(error) or isinstance(error, CellFailed)):
            self._plain(force)
        elif force or self.shell.call_pdb:
            with self.turn:
                if self.debugging.has_frames:
                    self.debug()
                else:
                    print(_NO_FRAMES, file=sys.stderr)

    @contextlib.contextmanager
    def _relay(self, failure: Failure, view: View) -> Iterator[Relay]:
        if not allows_stdin(getattr(self.shell, "kernel", None)):
            raise GuardError("The debugger needs an input box, and this front end has none.")
        command = failure.job.command
        request = CellRequest(command.cell, command.options, allow_stdin=True, message_id=None)
        try:
            with contextlib.closing(_DebuggerRelay(self.shell, view, request, self.secrets)) as relay:
                yield relay
        finally:
            view.dismiss()
