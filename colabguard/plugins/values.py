"""How the values of libraries, such as tensors and arrays, are described."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from colabguard.model.findings import Raised, Scene
from colabguard.model.report import Variable
from colabguard.plugins.discovery import ExtensionPoint

T = TypeVar("T")
MOST_SCANNED = 20_000_000  # elements, in the search for a NaN


class Weight(NamedTuple):
    """An estimate of the memory behind a value."""

    size: int
    nodes: int = 0  # of the autograd graph that it keeps alive


@dataclass(frozen=True)
class WorkerFailure:
    """An exception in a loader's worker, as the worker saw it."""

    raised: Raised
    scene: Scene


class Culprit(NamedTuple):
    """The value behind an exception."""

    text: str  # in the user's names: "y[11] is 5, but ..."
    value: float | None = None
    tensor: Any = None  # that holds the value
    row: int | None = None  # of the odd one among the samples that are being collated
    rows: int = 0
    cause: str | None = None  # of a rule, where the values show more than the message does


class ValueSupport:
    """How one library's values are described. A library provides it as `VALUES`.

    Each method returns None for what is not the library's, and runs none of the user's code.
    """

    def as_number(self, value: Any) -> float | None:
        """Return the Python number behind one of the library's scalars."""
        return None

    def weigh(self, value: Any) -> Weight | None:
        return None

    def sample(self, value: Any) -> object | None:
        """Return up to about a thousand of the numbers in a value, evenly spread, as Python values."""
        return None

    def describe(self, name: str, value: Any) -> Variable | None:
        """Describe a value without reading its elements."""
        return None

    def first_nonfinite(self, value: Any, *, on_devices: bool) -> tuple[list[int], float] | None:
        """Return the index and the value of the first element that is NaN or infinite."""
        return None

    def running_modules(self, stack: list[FrameType]) -> list[list[str]] | None:
        """Return the class and the path of each layer that is being called, outermost first."""
        return None

    def sample_being_loaded(self, stack: list[FrameType]) -> tuple[object, int] | None:
        """Return the data set that these frames are getting an item from, and the index of that item."""
        return None

    def in_worker(self, error: BaseException) -> WorkerFailure | None:
        """Return a worker's failure, if a loader has raised this exception in its place."""
        return None

    def culprit(self, error: BaseException) -> Culprit | None:
        return None


value_support = ExtensionPoint[ValueSupport]("VALUES", without_it="Reports cannot describe the values of {}")


def first_answer(ask: Callable[[ValueSupport], T | None]) -> T | None:
    return next((answer for answer in map(ask, value_support()) if answer is not None), None)


def as_number(value: object) -> float | None:
    for support in value_support():  # a plain loop, as this runs in every step
        if (number := support.as_number(value)) is not None:
            return number
    return None
