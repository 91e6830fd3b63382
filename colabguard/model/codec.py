"""Dataclasses from JSON, checked against their annotations, because stored files may be damaged."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def decode(kind: type[T], data: object) -> T:
    """Build `kind` from what `dataclasses.asdict` gave. Raises ValueError on any other shape.

    Unknown keys are ignored and missing ones take their defaults, so adding a field with a
    default keeps older files readable.
    """
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    origin = typing.get_origin(kind)
    args = typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (types.UnionType, typing.Union):
        for alternative in args[:-1]:
            with contextlib.suppress(ValueError):
                return _decode(alternative, data)
        return _decode(args[-1], data)
    if origin is typing.Literal and data in args:
        return data
    if origin is list and isinstance(data, list):
        return [_decode(args[0], item) for item in data]
    if origin is dict and isinstance(data, dict):
        return {key: _decode(args[1], value) for key, value in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        try:
            return kind(**{key: _decode(hints[key], value) for key, value in data.items() if key in hints})
        except TypeError as error:
            raise ValueError(str(error)) from None
    if type(data) is kind or (kind is float and type(data) is int):
        if kind in (int, float) and not abs(data) < 1e308:
            raise ValueError("a number is out of range")
        return data
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, found {type(data).__name__}")
