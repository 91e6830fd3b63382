"""Child process: describe arrays and NumPy's scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from colabguard.child.values import ValueSupport, Weight


def is_numeric(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.dtype.kind in "biuf"


class Arrays(ValueSupport):
    """Describes arrays and scalars."""

    def as_number(self, value: Any) -> float | None:
        if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
            number = value.item()
            return number if type(number) in (int, float) else None
        return None

    def weigh(self, value: Any) -> Weight | None:
        return Weight(value.nbytes) if issubclass(type(value), np.ndarray) else None

    def sample(self, value: Any) -> object | None:
        if issubclass(type(value), np.generic):
            scalar: object = value
            return scalar
        return value.reshape(-1)[:: 1 + value.size // 1000].tolist() if is_numeric(value) else None


VALUES = Arrays()
