"""Pretrained models, and what accelerate wraps around a model and its optimizer."""

from __future__ import annotations

from typing import Any

from colabguard.libraries.huggingface import compat
from colabguard.transfer.adapters.instances import new, raw, raw_unless_customised
from colabguard.transfer.pickling.type_adapter import TypeSupport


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
