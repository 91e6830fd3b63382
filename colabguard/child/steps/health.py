"""Child process: decide whether each step was healthy, and act on `--nan`."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType

from colabguard.child import frames
from colabguard.child.kernel.shell import Halt
from colabguard.child.steps.framework import Hit, Training
from colabguard.child.steps.loop_variables import loop_items
from colabguard.child.steps.support import Trial, step_support
from colabguard.model.errors import GuardError
from colabguard.model.events import Event, Warned, WentNonFinite
from colabguard.model.findings import NonFinite
from colabguard.model.options import NanPolicy
from colabguard.model.report import Step
from colabguard.rundir.scoreboard import DEVICE_MEMORY, Scoreboard
from colabguard.transfer.buffers.devices import device_support

_BETWEEN_LOOKS = 0.5  # seconds, at the memory of the GPU
_LOOKS = 32  # that are kept. As many steps at the start get one each.


class Health:
    """Checks the weights as each step ends."""

    def __init__(
        self, training: Training, policy: NanPolicy, board: Scoreboard, send: Callable[[Event], None]
    ) -> None:
        self._training, self._policy, self._board, self._send = training, policy, board, send
        self.hit: Hit | None = None
        self._diverged_trial: Trial | None = None
        self._next_look = 0.0
        self._device_memory: deque[tuple[int, int]] = deque(maxlen=_LOOKS)  # (steps, bytes in tensors)

    @property
    def has_stopped_the_cell(self) -> bool:
        return self.hit is not None and self._policy == "stop"

    def examine(self, good_steps: int, counters: dict[str, float], stack: list[FrameType]) -> float | None:
        """Returns the loss of the step that is ending. Raises `Halt` if the cell must stop."""
        with self._training.unrecorded():
            checks = self._policy != "off" and self.hit is None
            loss, hit = self._training.end_step(loop_items(stack) if checks else None)
            if hit:
                step = str(Step(0, 0.0, counters))
                found = NonFinite(hit.name, hit.value, hit.arrived, step, good_steps, frames.current_stack())
                self._report(hit, found, stack)
            if good_steps < _LOOKS or time.monotonic() > self._next_look:
                self._look_at_devices(good_steps)
        if self.has_stopped_the_cell:
            raise Halt
        return loss

    def _look_at_devices(self, good_steps: int) -> None:
        self._next_look, looks = time.monotonic() + _BETWEEN_LOOKS, self._device_memory
        used = [devices.memory_in_use() for devices in device_support()]
        self._board.words[DEVICE_MEMORY] = sum(reserved for _, reserved in used)
        if looks and good_steps <= looks[-1][0]:  # the count has started again, or a second optimizer steps
            earlier = [look for look in looks if look[0] < good_steps]
            self._device_memory = looks = deque(earlier, maxlen=_LOOKS)
        looks.append((good_steps, sum(allocated for allocated, _ in used)))

    def device_growth(self) -> float | None:
        """In bytes per step, lately. The first step is left out, as it makes the optimizer's state."""
        looks = [look for look in self._device_memory if look[0]]
        if len(looks) < 2:
            return None
        # The median, so that one evaluation or one long batch is not taken for growth.
        return statistics.median((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(looks))

    def _report(self, hit: Hit, found: NonFinite, stack: list[FrameType]) -> None:
        if trial := _current_trial(stack):  # the sweep is there to find out which trials diverge
            self._training.give_up_on_nonfinite()
            if trial != self._diverged_trial:
                self._send(Warned(f"{trial.name} diverged: {found}. The sweep goes on."))
            self._diverged_trial = trial
        else:
            self.hit = hit
            self._send(WentNonFinite(found))

    def is_worth_a_snapshot(self) -> bool:
        """Raises instead if the user has not yet heard what is wrong."""
        if self.hit or (self._policy == "off" and not self._training.weights_are_finite()):
            return False
        if self._diverged_trial and self._diverged_trial == _current_trial(frames.outward()):
            return False
        if not self._training.optimizers_are_finite():
            raise GuardError("an optimizer's state is not finite")
        return True


def _current_trial(stack: Iterable[FrameType]) -> Trial | None:
    trials = (support.trial_in(frame) for frame in stack for support in step_support())
    return next(filter(None, trials), None)
