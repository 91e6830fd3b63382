"""Notebook process: keep one warm child at hand, and replace it when it is dead or out of date."""

from __future__ import annotations

import contextlib
import signal

from colabguard.diagnosis.deaths import how_it_ended
from colabguard.model.errors import GuardError, describe
from colabguard.model.evidence import Progress
from colabguard.supervisor.child import Child
from colabguard.supervisor.clock import AwakeClock
from colabguard.supervisor.scratch import Scratch
from colabguard.supervisor.watch import Listener
from colabguard.transfer import ambient

_LONGEST_START, _LONGEST_TIDYING = 300.0, 60.0


class Children:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self.current: Child | None = None
        self.torch_problem = ""  # set once importing torch has killed a child; later ones leave it alone
        self.imports: dict[str, None] = {}  # installed modules that the notebook has imported

    def start(self, blocking: bool | None) -> Child:
        try:
            child = Child(self._scratch, blocking, self.torch_problem)
        except OSError as error:
            raise GuardError(
                f"The child could not be started ({describe(error)}). The cell did not run."
            ) from None
        child.warm(list(self.imports))
        return child

    def discard(self) -> None:
        child, self.current = self.current, None
        if child:
            if child.has_died and not child.cells:
                list(child.read(0))
                if child.is_importing_torch and child.process.returncode != -signal.SIGKILL:
                    self.torch_problem = f"the child {how_it_ended(child.process.returncode)}"
            child.close()

    def get(self, blocking: bool | None) -> Child:
        child = self.current
        if child and (
            child.has_died or (child.blocking, child.environment) != (blocking, ambient.start_environment())
        ):
            self.discard()
        self.current = self.current or self.start(blocking)
        return self.current

    def warm(self, blocking: bool | None) -> None:
        """In the background. If the child cannot start, the next guarded cell says why."""
        with contextlib.suppress(GuardError):
            child = self.get(blocking)
            if fresh := [name for name in self.imports if name not in child.imports]:
                child.warm(fresh)

    def ready(self, blocking: bool | None, listener: Listener) -> Child:
        """An idle child. One that died, or never finished tidying up, gets one successor."""
        inherited, torch_problem = self.current, self.torch_problem
        child = self.get(blocking)
        try:
            wait_until_idle(child, listener)
        except BaseException as error:
            if child.cells or not isinstance(error, KeyboardInterrupt):
                self.discard()
            worth_a_try = child is inherited or self.torch_problem != torch_problem
            if worth_a_try and isinstance(error, GuardError):
                return self.ready(blocking, listener)
            raise
        return child

    def take_unused(self, blocking: bool | None) -> Child:
        """A child that has run no cell. The caller closes it."""
        child = self.get(blocking)
        if child.cells:
            return self.start(blocking)
        self.current = None
        return child


def wait_until_idle(child: Child, listener: Listener) -> None:
    clock, noise = AwakeClock(), b""
    while not child.is_idle:
        died, waited = child.has_died, clock.now()
        for name, value in child.read(0.1):
            if name in ("stdout", "stderr") and child.cells:  # from a thread that an earlier cell started
                listener.text(name, value.decode(errors="replace"))
            elif isinstance(value, bytes):
                noise = (noise + value)[-2000:]
        if died or waited > (_LONGEST_TIDYING if child.cells else _LONGEST_START):
            ending = how_it_ended(child.process.returncode) if died else f"gave no answer in {waited:.0f} s"
            said = "".join(f"\n  {line}" for line in noise.decode(errors="replace").strip().splitlines()[-6:])
            raise GuardError(f"The child could not start: it {ending}. The cell did not run.{said}")
        listener.progress(Progress(waited, "start"))
