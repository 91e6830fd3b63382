"""Private names of transformers and accelerate."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from colabguard.child import frames


def shared_state(state_class: Any) -> dict[str, Any]:
    """Of one of accelerate's state classes. It is the `__dict__` of each instance."""
    state: dict[str, Any] = state_class._shared_state
    return state


def register_model_class(cls: Any) -> None:
    """`PreTrainedModel.__init__` enters its class in a table, without which `hidden_states` is None."""
    table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", None)
    if table is not None:
        dict.__setitem__(table, str(cls), cls._can_record_outputs)


LOAD_WEIGHTS = "_load_from_checkpoint"  # a method of Trainer
REMAKES_SCHEDULER = "_created_lr_scheduler"  # an attribute of Trainer
IS_SET_UP = "_initialized"  # an attribute of a tracker's callback


def place_in_training(frame: FrameType | None) -> tuple[int, int]:
    """The epoch and the steps in each, from the variables of the loop that has called `get_batch_samples`."""
    for each in frames.outward(frame):
        if "num_update_steps_per_epoch" in each.f_code.co_varnames:
            variables = frames.variables_of(each)
            return variables["epoch"], variables["num_update_steps_per_epoch"]
    raise LookupError("the Trainer's loop is not on the stack")
