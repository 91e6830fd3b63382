"""Pillow: how its images cross."""

from __future__ import annotations

from typing import Any

from colabguard.transfer.adapters.instances import State, reduce_by_protocol
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport

PACKAGES = ("PIL",)


class Pixels(State):
    """The content of an image."""

    def apply(self, obj: Any, content: Any) -> None:
        obj.load()
        old = obj.im
        own = not obj.readonly
        super().apply(obj, content)
        if own and obj.mode != "P" and (old.mode, old.size) == (obj.mode, obj.size):
            old.paste(obj.im, (0, 0, *obj.size))
            obj.im = old


ADAPTERS = TypeSupport({"PIL.Image.Image": TypeAdapter(reduce_by_protocol, (Pixels(),), fragile=True)})
