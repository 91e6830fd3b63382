"""Child process: point out a compiled function on the failing line, as it checks no index."""

from __future__ import annotations

from typing import Any

from colabguard.child.values import ValueSupport
from colabguard.model.report import COMPILED_BY_NUMBA, Variable


class Dispatchers(ValueSupport):
    """Describes what `numba.jit` makes."""

    def describe(self, name: str, value: Any) -> Variable | None:
        is_compiled = type(value).__module__.startswith("numba.") and type(value).__name__.endswith(
            "Dispatcher"
        )
        return Variable(name, COMPILED_BY_NUMBA) if is_compiled else None


VALUES = Dispatchers()
