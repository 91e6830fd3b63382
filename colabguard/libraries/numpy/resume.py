"""Child process: NumPy's generators and arrays, in a loop that is resumed."""

from __future__ import annotations

from typing import Any

import numpy as np

from colabguard.child.resume.support import ResumeSupport
from colabguard.libraries.numpy.values import is_numeric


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
