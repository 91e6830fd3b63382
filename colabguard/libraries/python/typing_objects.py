"""Type variables and `type` aliases, which pickle only by name, and which cloudpickle copies in part."""

from __future__ import annotations

import sys
import typing
from typing import Any

from colabguard.transfer.adapters.code import by_name
from colabguard.transfer.pickling.type_adapter import TypeAdapter, object_may_refuse
from colabguard.transfer.pickling.writer import Writer


def _is_importable(obj: Any) -> bool:
    module = sys.modules.get(obj.__module__) if obj.__module__ != "__main__" else None
    return getattr(module, obj.__name__, None) is obj


def new_type_variable(kind: str, name: str, constraints: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return _call_from_notebook(getattr(typing, kind), name, *constraints, **options)


def new_type_alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return _call_from_notebook(vars(typing)["TypeAliasType"], name, value, type_params=parameters)


def _call_from_notebook(cls: type, *args: Any, **kwargs: Any) -> Any:
    """These types take their `__module__` from the code that makes them."""
    scope = {"__name__": "__main__", "cls": cls, "args": args, "kwargs": kwargs}
    return eval("cls(*args, **kwargs)", scope)


def _reduce_type_variable(writer: Writer, variable: Any) -> Any:
    if _is_importable(variable):
        return by_name(variable, variable.__name__)
    with object_may_refuse():  # its bound and its default are evaluated only now
        options = {
            option: value
            for option in ("bound", "covariant", "contravariant", "infer_variance")
            if (value := getattr(variable, f"__{option}__", None)) not in (None, False)
        }
        if hasattr(variable, "has_default") and variable.has_default():
            options["default"] = variable.__default__
        constraints = getattr(variable, "__constraints__", ())
    return new_type_variable, (type(variable).__name__, variable.__name__, constraints, options)


def _reduce_type_alias(writer: Writer, alias: Any) -> Any:
    if _is_importable(alias):
        return by_name(alias, alias.__name__)
    with object_may_refuse():
        return new_type_alias, (alias.__name__, alias.__value__, alias.__type_params__)


TYPING_ADAPTERS = {
    "typing.TypeVar": TypeAdapter(_reduce_type_variable),
    "typing.TypeVarTuple": TypeAdapter(_reduce_type_variable),
    "typing.ParamSpec": TypeAdapter(_reduce_type_variable),
    "typing.TypeAliasType": TypeAdapter(_reduce_type_alias),
}
