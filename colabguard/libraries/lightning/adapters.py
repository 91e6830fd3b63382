"""A `LightningModule` crosses by its attributes, as any module does."""

from __future__ import annotations

from typing import Any

from colabguard.libraries.lightning import compat
from colabguard.transfer.adapters.instances import raw_unless_customised
from colabguard.transfer.pickling.components import Attributes
from colabguard.transfer.pickling.type_adapter import TypeSupport


class LightningAttributes(Attributes):
    """The attributes of a `LightningModule`, without its table of metrics by their ids.

    A `fit` that ends early leaves that table behind. It is made again when needed.
    """

    def local(self, obj: Any) -> dict[str, Any]:
        return {compat.METRICS_BY_ID: None}


ADAPTERS = TypeSupport(
    dict.fromkeys(
        ("lightning.pytorch.core.module.LightningModule", "pytorch_lightning.core.module.LightningModule"),
        raw_unless_customised(LightningAttributes()),
    ),
    pickles_for_checkpoints=("lightning", "pytorch_lightning", "lightning_fabric"),
)
