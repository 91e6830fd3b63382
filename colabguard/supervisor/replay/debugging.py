"""Notebook process: get a debugger to the last failure, in the frames that are left of it or by a replay."""

from __future__ import annotations

import dataclasses
import linecache
from dataclasses import dataclass
from pathlib import Path

from colabguard.diagnosis.replays import before_debugging
from colabguard.diagnosis.verdict import diagnose
from colabguard.model.commands import Replay
from colabguard.model.errors import GuardError
from colabguard.model.evidence import Attempt
from colabguard.model.report import Frame, innermost_own
from colabguard.supervisor.dispatch import Dispatcher
from colabguard.supervisor.failure import Failure
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.process.child import Child
from colabguard.supervisor.process.pool import ChildPool
from colabguard.supervisor.replay.replayer import Replayer

_COMPARED = 40  # characters of a line, as a report shortens long ones


@dataclass
class Debugging:
    """Opens the debugger, always in a child, so that it cannot change the notebook's variables."""

    dispatcher: Dispatcher
    children: ChildPool
    replayer: Replayer
    secrets: NotebookSecrets

    def _holder(self) -> Child | None:
        child = self.children.current
        return child if child and child.holds_frames and not child.has_died else None

    @property
    def has_frames(self) -> bool:
        """Whether the child still holds the frames of the last failure, if that was an exception."""
        return self._holder() is not None

    def post_mortem(self, failure: Failure, modules: dict[str, str], listener: Listener) -> None:
        if child := self._holder():
            self.dispatcher.post_mortem(child, failure.job, modules, listener)

    def free_the_device(self) -> None:
        """Have the child drop its held frames before a plain cell that may need their GPU memory."""
        if (child := self._holder()) and child.runtime.gpus:
            child.drop_frames()

    def replay(self, failure: Failure, modules: dict[str, str], listener: Listener) -> None:
        """Replay the failure, and open the debugger at the failing line.

        `modules` are the notebook's modules, by its names for them.
        """
        if edited := _edited_file(failure.attempt.report.stack):
            raise GuardError(f"{edited} has changed since the failure. Run the cell again first.")
        try:
            ending = self._replay(failure, modules, listener)
        except KeyboardInterrupt:
            ending = "The replay was stopped"
        listener.warning(f"{ending}. Your variables and your files are unchanged.")

    def _replay(self, failure: Failure, modules: dict[str, str], listener: Listener) -> str:
        self.replayer.locate(failure, listener)
        first = failure.attempt
        if not first.report.stack:
            raise GuardError("That run left no stack, so there is no line to stop at.")
        replay = Replay(first.step, "debug", at=first.report.stack, nonfinite=first.nonfinite is not None)
        counted, start = self.replayer.rerun(failure, replay, listener)
        said = self.secrets.hide(before_debugging(first, Attempt(counted, diagnose(counted)), start))
        if not counted.visit:
            raise GuardError(
                f"{said} It did not reach the failing line in that step, so there is nowhere to stop."
            )
        listener.warning(said)
        replay = dataclasses.replace(
            replay, visit=counted.visit, visit_checksum=counted.visit_checksum, modules=modules
        )
        ended, _ = self.replayer.rerun(failure, replay, listener)
        if ended.visit < counted.visit:
            raise GuardError("The replay took another way this time, and did not get to the failing line.")
        report = diagnose(ended)
        if report.kind == "ok" or ended.returncode == 0:  # which is how `q` leaves
            return "The replay has ended"
        return f"The replay has ended: {self.secrets.hide(report.headline)}"


def _edited_file(stack: list[Frame]) -> str | None:
    """Return the file of the user's failing line, if that line has changed since the failure."""
    own = innermost_own(stack)
    if own and own.source and (path := Path(own.file).expanduser()).is_file():
        linecache.checkcache(str(path))
        if linecache.getline(str(path), own.line).strip()[:_COMPARED] != own.source.strip()[:_COMPARED]:
            return own.file
    return None
