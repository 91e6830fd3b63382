"""Notebook process: get a debugger to the last failure, in the frames that are left of it or by a replay."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from colabguard.diagnosis.replays import before_debugging
from colabguard.diagnosis.verdict import diagnose
from colabguard.model.commands import Replay
from colabguard.model.errors import GuardError
from colabguard.model.evidence import Attempt
from colabguard.supervisor.dispatch import Dispatcher
from colabguard.supervisor.failure import Failure
from colabguard.supervisor.history.secrets import Secrets
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.process.child import Child
from colabguard.supervisor.process.pool import ChildPool
from colabguard.supervisor.replay.replayer import Replayer


@dataclass
class Debugging:
    """Opens the debugger, always in a child, so that it cannot change the notebook's variables."""

    dispatcher: Dispatcher
    children: ChildPool
    replayer: Replayer
    secrets: Secrets

    def _holder(self) -> Child | None:
        child = self.children.current
        return child if child and child.holds_frames and not child.has_died else None

    @property
    def has_frames(self) -> bool:
        """Of the last failure, if that was an exception."""
        return self._holder() is not None

    def post_mortem(self, failure: Failure, listener: Listener) -> None:
        if child := self._holder():
            self.dispatcher.post_mortem(child, failure.job, listener)

    def free_the_device(self) -> None:
        """Of the frames, before a plain cell that may need it."""
        if (child := self._holder()) and child.runtime.gpus:
            child.drop_frames()

    def replay(self, failure: Failure, listener: Listener) -> None:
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
        ended, _ = self.replayer.rerun(failure, dataclasses.replace(replay, visit=counted.visit), listener)
        if ended.visit < counted.visit:
            raise GuardError("The replay took another way this time, and did not get to the failing line.")
        report = diagnose(ended)
        how = "" if report.kind == "ok" else f": {self.secrets.hide(report.headline)}"
        listener.warning(f"The replay has ended{how}. Your variables are unchanged.")
