"""TensorBoard: how its writers cross."""

from __future__ import annotations

from typing import Any

from colabguard.transfer.adapters.instances import raw
from colabguard.transfer.pickling.components import Attributes
from colabguard.transfer.pickling.type_adapter import TypeSupport

PACKAGES = ("tensorboard", "tensorboardX")


class WriterAttributes(Attributes):
    """The attributes of a `SummaryWriter`, without its open event files.

    TensorBoard's writer opens a new event file in its folder when it finds that it has none.
    """

    def local(self, obj: Any) -> dict[str, Any]:
        return {"file_writer": None, "all_writers": None, "purge_step": None}

    def views(self, objects: Any, baseline: Any) -> list[Any]:
        for obj in objects:
            obj.flush()
        return super().views(objects, baseline)

    def content(self, obj: Any) -> Any:
        obj.flush()
        return super().content(obj)


ADAPTERS = TypeSupport(
    dict.fromkeys(
        ("torch.utils.tensorboard.writer.SummaryWriter", "tensorboardX.writer.SummaryWriter"),
        lambda cls: raw(cls, WriterAttributes()),
    )
)
