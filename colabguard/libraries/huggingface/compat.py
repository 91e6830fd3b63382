"""Private names of transformers and accelerate."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from colabguard.compat.frames import set_variable, variables_of


def shared_state(state_class: Any) -> dict[str, Any]:
    """Return the state of one of accelerate's state classes. It is the `__dict__` of each instance."""
    state: dict[str, Any] = state_class._shared_state
    return state


def register_model_class(cls: Any) -> None:
    """Enter a model's class in transformers' table, as `PreTrainedModel.__init__` does.

    Without that entry, `hidden_states` is None.
    """
    table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", None)
    if table is not None:
        dict.__setitem__(table, str(cls), cls._can_record_outputs)


LOAD_WEIGHTS = "_load_from_checkpoint"  # a method of Trainer
REMAKES_SCHEDULER = "_created_lr_scheduler"  # an attribute of Trainer
IS_SET_UP = "_initialized"  # an attribute of a tracker's callback
_RUNNING_LOSS = "_tr_loss"  # an attribute of Trainer, in the versions where it is no variable of the loop


class Progress:
    """The part of a Trainer's progress that is in the variables of its loop."""

    def __init__(self, frame: FrameType, trainer: Any) -> None:
        self._frame = frame
        self._trainer = trainer
        self._variables = variables_of(frame)
        self.epoch: int = self._variables["epoch"]
        self.steps_per_epoch: int = self._variables["num_update_steps_per_epoch"]

    @contextlib.contextmanager
    def stored_in_trainer(self) -> Iterator[None]:
        """Keep the sum of the losses since the last log where a snapshot finds it, on every version."""
        if "tr_loss" not in self._variables:
            yield
            return
        vars(self._trainer)[_RUNNING_LOSS] = self._variables["tr_loss"]
        try:
            yield
        finally:
            del vars(self._trainer)[_RUNNING_LOSS]

    def catch_up(self, batches: int) -> None:
        """Make the loop go on as if it had trained on the first batches of this epoch."""
        set_variable(self._frame, "step", self._variables["step"] + batches)
        if "tr_loss" in self._variables:
            # Not every stored snapshot has it.
            self._variables["tr_loss"] += vars(self._trainer).pop(_RUNNING_LOSS, 0)


def progress_in(frame: FrameType, trainer: Any) -> Progress | None:
    """Return the progress in a frame of a Trainer's loop, or None for any other frame.

    A copy of the loop, such as Unsloth compiles, counts too.
    """
    is_loop = {"epoch", "num_update_steps_per_epoch", "step"} <= set(frame.f_code.co_varnames)
    return Progress(frame, trainer) if is_loop else None
