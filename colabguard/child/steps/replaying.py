"""Child process: let a replay run at full speed up to the failing step, and trace that one."""

from __future__ import annotations

from colabguard.code.loops import LoopSite, find_loops
from colabguard.code.names import parse
from colabguard.model.commands import Replay, RunCell
from colabguard.model.errors import Halt
from colabguard.watch.framework import Tracer
from colabguard.watch.health import Health
from colabguard.watch.loops import Loop
from colabguard.watch.steps import StepCounter, StepObserver


class Replaying(StepObserver):
    """An observer that starts a tracer at the step that failed, and ends the cell after it.

    It is made before the cell is prepared, while the variables are as they were sent.
    """

    def __init__(
        self, command: RunCell, replay: Replay, tracer: Tracer, steps: StepCounter, health: Health
    ) -> None:
        self._failing_step = replay.step
        self._tracer = tracer
        self._steps = steps
        self._health = health
        self._first_traced = max(0, replay.step - replay.lead)
        steps.tells_every_pass = True  # or the failing step of a fast loop might go by unseen
        self._is_tracing = False
        self._stepping: Loop | None = None  # the loop in which the last step was made
        self._loops_seen: set[str] = set()
        # The cell's own loops get instrumented, and a script needs them as they were written.
        self._originals = {site.key: site.node for site in find_loops(parse(command.cell.program))}
        if replay.own_snapshot or not command.resume:  # else the cell as written is not what failed
            tracer.at_cell(command.cell.program)

    def __enter__(self) -> None:
        if self._first_traced == 0:
            self._start()

    def __exit__(self, *_: object) -> None:
        traced = self._is_tracing
        self._stop()
        if traced and self._health.hit and self._health.hit.circumstances.is_traceable:
            self._tracer.explain(self._health.hit)

    def after_step(self) -> None:
        steps = self._steps
        self._stepping = steps.loops[-1] if steps.loops else None
        if self._first_traced <= steps.count <= self._failing_step:
            self._start()
        elif steps.count > self._failing_step and steps.has_optimizer:
            raise Halt
        elif self._failing_step:  # a lesser kind of step: the count may yet start again
            self._stop()

    def after_resuming(self) -> None:
        self.after_step()

    def at_item(self, site: LoopSite | None, item: object) -> bool:
        """Tell the tracer of a pass of the training loop. As an `ItemWatcher`, it watches to the end."""
        if site is None or not site.in_cell:  # a script would lack the function's variables
            return False
        trains = site.key == self._stepping.site.key if self._stepping else site.key not in self._loops_seen
        if self._is_tracing and trains:
            self._loops_seen.add(site.key)
            self._tracer.at_pass(self._originals[site.key], item)
        return False

    def _start(self) -> None:
        if not self._is_tracing:
            self._is_tracing = True
            self._loops_seen.clear()
            self._tracer.start()

    def _stop(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            self._tracer.stop()
