"""Child process: how the values of libraries, such as tensors and arrays, are described."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from colabguard.plugins import ExtensionPoint

T = TypeVar("T")


class Weight(NamedTuple):
    """An estimate of the memory behind a value."""

    size: int
    nodes: int = 0  # of the autograd graph that it keeps alive


class ValueSupport:
    """How one library's values are described. A library provides it as `VALUES`.

    Each method returns None for what is not the library's, and runs none of the user's code.
    """

    def as_number(self, value: Any) -> float | None:
        """The Python number behind one of its scalars."""
        return None

    def weigh(self, value: Any) -> Weight | None:
        return None

    def sample(self, value: Any) -> object | None:
        """Up to about a thousand of the numbers in it, evenly spread, as Python values."""
        return None

    def culprit(self, error: BaseException) -> str | None:
        """The value behind an exception, in the user's names: "y[11] is 5, but ..."."""
        return None


value_support = ExtensionPoint[ValueSupport]("values", without_it="Reports cannot describe the values of {}")


def first_answer(ask: Callable[[ValueSupport], T | None]) -> T | None:
    return next((answer for answer in map(ask, value_support()) if answer is not None), None)


def as_number(value: object) -> float | None:
    for support in value_support():  # a plain loop, as this runs in every step
        if (number := support.as_number(value)) is not None:
            return number
    return None
