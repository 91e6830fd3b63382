"""Describe NumPy's arrays, and say what resuming must know of its generators and shuffles."""

from __future__ import annotations

from typing import Any

import numpy as np

from colabguard.model.report import Variable
from colabguard.plugins.training import ResumeSupport
from colabguard.plugins.values import MOST_SCANNED, ValueSupport, Weight
from colabguard.rundir.ring import short_dtype


def is_numeric(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.dtype.kind in "biuf"


class Arrays(ValueSupport):
    """Describes arrays and scalars."""

    def as_number(self, value: Any) -> float | None:
        if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
            number = value.item()
            return number if type(number) in (int, float) else None
        return None

    def describe(self, name: str, value: Any) -> Variable | None:
        if (number := self.as_number(value)) is not None:
            return Variable(name, "", detail=f"= {number:.6g}")
        if not issubclass(type(value), np.ndarray):
            return None
        array = np.ndarray.view(value, np.ndarray)
        return Variable(name, "", short_dtype(array.dtype.name), list(array.shape), array.nbytes)

    def first_nonfinite(self, value: Any, *, on_devices: bool) -> tuple[list[int], float] | None:
        if type(value) is not np.ndarray or value.dtype.kind != "f" or value.size > MOST_SCANNED:
            return None
        if (is_finite := np.isfinite(value)).all():
            return None
        index = np.unravel_index(is_finite.argmin(), value.shape)
        return list(map(int, index)), float(value[index])

    def weigh(self, value: Any) -> Weight | None:
        return Weight(value.nbytes) if issubclass(type(value), np.ndarray) else None

    def sample(self, value: Any) -> object | None:
        if issubclass(type(value), np.generic):
            scalar: object = value
            return scalar
        return value.reshape(-1)[:: 1 + value.size // 1000].tolist() if is_numeric(value) else None


VALUES = Arrays()


class Shuffles(ResumeSupport):
    """Resumes loops that shuffle with NumPy."""

    def generator_state(self, value: Any) -> Any:
        if not type(value).__module__.startswith("numpy.random"):  # NumPy imports that on first use
            return None
        if type(value) is np.random.Generator:
            return value.bit_generator.state
        return value.get_state() if type(value) is np.random.RandomState else None

    def set_generator_state(self, generator: Any, state: Any) -> None:
        if type(generator) is np.random.Generator:
            generator.bit_generator.state = state
        else:
            generator.set_state(state)

    def length(self, value: Any) -> int | None:
        return len(value) if type(value) is np.ndarray and value.ndim else None

    def copy_of_array(self, value: Any, largest: int) -> Any:
        return value.copy() if is_numeric(value) and value.nbytes <= largest else None


RESUME = Shuffles()
