"""Private names of transformers and accelerate."""

from __future__ import annotations

import sys
from typing import Any


def shared_state(state_class: Any) -> dict[str, Any]:
    """Of one of accelerate's state classes. It is the `__dict__` of each instance."""
    state: dict[str, Any] = state_class._shared_state
    return state


def register_model_class(cls: Any) -> None:
    """`PreTrainedModel.__init__` enters its class in a table, without which `hidden_states` is None."""
    table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", None)
    if table is not None:
        dict.__setitem__(table, str(cls), cls._can_record_outputs)
