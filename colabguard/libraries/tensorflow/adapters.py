"""TensorFlow's variables, which are updated in place."""

from __future__ import annotations

import importlib
from typing import Any

from colabguard.libraries.tensorflow import compat
from colabguard.transfer.adapters.instances import Summary
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport
from colabguard.transfer.pickling.writer import Writer

_OPTIONS = ("trainable", "dtype", "constraint", "synchronization", "aggregation", "shape")


class Value(Summary):
    """The numbers in a variable."""

    def read(self, obj: Any) -> Any:
        return obj.numpy()

    def apply(self, obj: Any, content: Any) -> None:
        obj.assign(content)


def new_variable(value: Any, name: str, options: dict[str, Any]) -> Any:
    return importlib.import_module("tensorflow").Variable(value, name=name, **options)


def default_strategy() -> Any:
    return importlib.import_module("tensorflow").distribute.get_strategy()


def _reduce_variable(writer: Writer, variable: Any) -> Any:
    options = {name: getattr(variable, name) for name in _OPTIONS}
    return new_variable, (variable.numpy(), variable.name.rpartition(":")[0], options)


ADAPTERS = TypeSupport(
    {
        compat.VARIABLE_CLASS: TypeAdapter(_reduce_variable, (Value(),)),
        compat.DEFAULT_STRATEGY_CLASS: TypeAdapter(lambda writer, strategy: (default_strategy, ())),
    }
)
