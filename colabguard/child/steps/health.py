"""Child process: decide whether each step was healthy, and act on `--nan`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType

from colabguard.child import frames
from colabguard.child.kernel.shell import Halt
from colabguard.child.scene.describe import describe_scene, present_places
from colabguard.child.scene.naming import name_of
from colabguard.child.steps.framework import Hit, Training
from colabguard.child.steps.loop_variables import loop_items, named_loop_items
from colabguard.child.steps.support import Trial, step_support
from colabguard.child.values import as_number
from colabguard.log import BestEffort
from colabguard.model.errors import GuardError
from colabguard.model.events import Described, Event, Informed, Warned, WentNonFinite
from colabguard.model.findings import NonFinite
from colabguard.model.options import NanPolicy
from colabguard.model.report import Step
from colabguard.rundir.scoreboard import DEVICE_MEMORY, Scoreboard
from colabguard.transfer.buffers.devices import device_support

_BETWEEN_LOOKS = 0.5  # seconds, at the memory of the GPU
_NOTICE_AFTER, _STOP_AFTER = 5, 20  # steps in a row whose loss is not finite
_BLOWN_UP = 1000  # times the least loss
_PAST_THE_LOSS = ("gradient", "update")
_LOOKS = 32  # that are kept. As many steps at the start get one each.


StepEnding = tuple[float | None, Hit | None]  # a step's loss, and the first weight that it has ruined


class Health:
    """Checks the weights and the loss as each step ends."""

    def __init__(
        self,
        training: Training,
        policy: NanPolicy,
        board: Scoreboard,
        send: Callable[[Event], None],
        replayed_step: int | None,
    ) -> None:
        self._replayed_step = replayed_step
        self._bad_losses = 0  # in a row
        self._least_loss, self._last_loss = math.inf, 0.0  # in magnitude, of the finite ones
        self._training, self._policy, self._board, self._send = training, policy, board, send
        self.hit: Hit | None = None
        self._diverged_trial: Trial | None = None
        self._next_look = 0.0
        self._device_memory: deque[tuple[int, int]] = deque(maxlen=_LOOKS)  # (steps, bytes in tensors)

    @property
    def has_stopped_the_cell(self) -> bool:
        return self.hit is not None and self._policy == "stop"

    def examine(
        self,
        good_steps: int,
        counters: dict[str, float],
        stack: list[FrameType],
        ended: StepEnding | None = None,
    ) -> float | None:
        """Returns the loss of the step that is ending. Raises `Halt` if the cell must stop.

        `ended` is given by a library whose steps the framework does not see.
        """
        with self._training.unrecorded():
            checks = self._policy != "off" and self.hit is None
            loss, hit = ended or self._training.end_step(loop_items(stack) if checks else None)
            if loss is not None and math.isfinite(loss):
                self._bad_losses, self._last_loss = 0, abs(loss)
                self._least_loss = min(self._least_loss, abs(loss))
            elif loss is not None and checks and not (hit or ended):
                hit = self._note_bad_loss(good_steps)
            if hit and checks:
                self._report(hit, self._finding(hit, good_steps, counters), stack)
            if good_steps < _LOOKS or time.monotonic() > self._next_look:
                self._look_at_devices(good_steps)
        if self.has_stopped_the_cell:
            raise Halt
        return loss

    def _note_bad_loss(self, good_steps: int) -> Hit | None:
        """No weight is ruined, but nothing is learnt either."""
        self._bad_losses += 1
        if self._bad_losses == _NOTICE_AFTER and self._replayed_step is None:
            then = f" The cell stops if that lasts for {_STOP_AFTER}." if self._policy == "stop" else ""
            self._send(
                Informed(
                    f"colabguard: the loss has not been finite for {_NOTICE_AFTER} steps in a row.{then}"
                )
            )
        is_due = self._bad_losses == _STOP_AFTER or good_steps == self._replayed_step
        return self._training.loss_as_hit() if is_due else None

    def _finding(self, hit: Hit, good_steps: int, counters: dict[str, float]) -> NonFinite:
        has_blown_up = self._last_loss > _BLOWN_UP * max(self._least_loss, 1.0)
        circumstances = dataclasses.replace(
            hit.circumstances, grew=[self._least_loss, self._last_loss] if has_blown_up else []
        )
        in_a_row = self._bad_losses if hit.arrived == "loss" else 1
        step = str(Step(0, 0.0, counters))
        return NonFinite(
            hit.name,
            hit.value,
            hit.arrived,
            step,
            good_steps + 1 - in_a_row,
            frames.current_stack(),
            circumstances,
            in_a_row,
        )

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
            self._least_loss = math.inf
            if trial != self._diverged_trial:
                self._send(Warned(f"{trial.name} diverged: {found}. The sweep goes on."))
            self._diverged_trial = trial
        else:
            self.hit = hit
            self._send(WentNonFinite(found))
            if self._policy == "stop":
                self._describe(hit, stack)

    def _describe(self, hit: Hit, stack: list[FrameType]) -> None:
        """The line that ends a step says little, so its batch is added."""
        with BestEffort("describing the step"):
            batch = [
                (name, value)
                for name, value in named_loop_items(stack)
                if as_number(value) is None and type(value) is not int
            ]
            batch = batch or [(name_of(value, reversed(stack)) or "input", value) for value in hit.inputs[:2]]
            *_, scene = describe_scene(present_places(), on_devices=True, also=batch)
            # A NaN that the loss masks does no harm.
            self._send(
                Described(dataclasses.replace(scene, sample=None) if hit.arrived in _PAST_THE_LOSS else scene)
            )

    def is_worth_a_snapshot(self) -> bool:
        """Raises instead if the user has not yet heard what is wrong."""
        if (
            self.hit
            or self._bad_losses
            or (self._policy == "off" and not self._training.weights_are_finite())
        ):
            return False
        if self._diverged_trial and self._diverged_trial == _current_trial(frames.outward()):
            return False
        if not self._training.optimizers_are_finite():
            raise GuardError("an optimizer's state is not finite")
        return True


def _current_trial(stack: Iterable[FrameType]) -> Trial | None:
    trials = (support.trial_in(frame) for frame in stack for support in step_support())
    return next(filter(None, trials), None)
