"""A progress bar crosses by its attributes."""

from __future__ import annotations

from typing import Any

from colabguard.transfer.adapters.instances import new, raw
from colabguard.transfer.pickling.type_adapter import TypeSupport


def new_bar(cls: Any) -> Any:
    """tqdm makes its class's lock in `__new__`."""
    cls.get_lock()
    return new(cls)


ADAPTERS = TypeSupport({"tqdm.std.tqdm": lambda cls: raw(cls, make=new_bar)})
