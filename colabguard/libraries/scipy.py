"""SciPy: describe its sparse matrices."""

from __future__ import annotations

from typing import Any

from colabguard.model.report import Variable
from colabguard.plugins.values import ValueSupport
from colabguard.rundir.ring import short_dtype

PACKAGES = ("scipy.sparse",)


class SparseMatrices(ValueSupport):
    """Value support that describes a sparse matrix by the shape that it would have if it were dense."""

    def describe(self, name: str, value: Any) -> Variable | None:
        if not (type(value).__module__.startswith("scipy.sparse") and hasattr(value, "nnz")):
            return None
        size = value.nnz * (value.dtype.itemsize + 4)  # an index goes with each value
        return Variable(
            name,
            type(value).__name__,
            short_dtype(value.dtype.name),
            list(map(int, value.shape)),
            int(size),
            is_sparse=True,
        )


VALUES = SparseMatrices()
