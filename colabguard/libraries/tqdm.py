"""tqdm: a progress bar crosses by its attributes, and goes on counting when its loop is resumed."""

from __future__ import annotations

from typing import Any

from colabguard.plugins.training import ResumeSupport
from colabguard.transfer.adapters.instances import new, raw
from colabguard.transfer.pickling.type_adapter import TypeSupport


def new_bar(cls: Any) -> Any:
    """Make an empty bar, and its class's lock, which tqdm would make in `__new__`."""
    cls.get_lock()
    return new(cls)


ADAPTERS = TypeSupport({"tqdm.std.tqdm": lambda cls: raw(cls, make=new_bar)})


class Bars(ResumeSupport):
    """Resume support that keeps a progress bar, as a new one would start at 0."""

    def survives_resuming(self, value: Any) -> bool:
        return type(value).__module__.startswith("tqdm")

    def length(self, value: Any) -> int | None:
        total = vars(value).get("total") if self.survives_resuming(value) else None
        return total if type(total) is int else None

    def may_enter_again(self, maker: str) -> bool:
        return maker.startswith("tqdm.")


RESUME = Bars()
