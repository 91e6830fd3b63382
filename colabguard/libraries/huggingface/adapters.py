"""How Hugging Face's models cross, and the state of Accelerate."""

from __future__ import annotations

from typing import Any

from colabguard.libraries.huggingface import compat
from colabguard.transfer.adapters.instances import new, raw, raw_unless_customised
from colabguard.transfer.pickling.type_adapter import TypeSupport
from colabguard.transfer.process_settings import Setting


def new_pretrained(cls: Any) -> Any:
    compat.register_model_class(cls)
    return new(cls)


ADAPTERS = TypeSupport(
    {
        "transformers.modeling_utils.PreTrainedModel": raw_unless_customised(make=new_pretrained),
        "accelerate.optimizer.AcceleratedOptimizer": raw_unless_customised(),
        # Around `forward` under mixed precision. It refuses pickle, to keep itself out of saved models.
        "accelerate.utils.operations.ConvertOutputsToFp32": raw,
    },
    pickles_for_checkpoints=("accelerate",),
)


def _read_state(module: Any) -> dict[str, Any]:
    names = "PartialState", "AcceleratorState"
    return {name: dict(compat.shared_state(getattr(module, name))) for name in names}


def _write_state(module: Any, name: str, values: dict[str, Any]) -> None:
    shared = compat.shared_state(getattr(module, name))
    shared.clear()
    shared.update(values)


SETTINGS = {"accelerate": Setting("The state of accelerate", "accelerate.state", _read_state, _write_state)}
