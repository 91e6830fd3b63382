"""Child process: describe frames and series."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from colabguard.child.values import MOST_SCANNED, ValueSupport, short_dtype
from colabguard.model.report import Variable


class Frames(ValueSupport):
    """Describes frames and series, but not those of a subclass, whose code would run."""

    def describe(self, name: str, value: Any) -> Variable | None:
        if type(value) not in (pd.DataFrame, pd.Series):
            return None
        dtypes = {str(dtype) for dtype in (value.dtypes if value.ndim == 2 else [value.dtype])}
        dtype = short_dtype(dtypes.pop()) if len(dtypes) == 1 else ""
        size = (
            int(np.sum(value.memory_usage())) if value.ndim == 1 or value.shape[1] < 1000 else 8 * value.size
        )
        return Variable(name, type(value).__name__, dtype, list(value.shape), size)

    def first_nonfinite(self, value: Any, *, on_devices: bool) -> tuple[list[int], float] | None:
        """By position, as for `iloc`."""
        if type(value) not in (pd.DataFrame, pd.Series) or value.size > MOST_SCANNED:
            return None
        table, found = pd.DataFrame(value), []
        for column in (at for at, dtype in enumerate(table.dtypes) if dtype.kind == "f"):
            numbers = table.iloc[:, column].to_numpy(float, na_value=np.nan)
            found += [
                ([int(row), column][: value.ndim], float(numbers[row]))
                for row in np.flatnonzero(~np.isfinite(numbers))[:1]
            ]
        return min(found, key=lambda each: each[0], default=None)


VALUES = Frames()
