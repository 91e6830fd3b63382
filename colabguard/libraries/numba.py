"""Numba: point out a compiled function on the failing line, as it checks no index."""

from __future__ import annotations

from typing import Any

from colabguard.model.report import Variable
from colabguard.plugins.errors import KnownErrors, Rule, Symptoms
from colabguard.plugins.values import ValueSupport

_COMPILED = "numba function"  # a `Variable.kind`


class Dispatchers(ValueSupport):
    """Value support for the functions that `numba.jit` makes."""

    def describe(self, name: str, value: Any) -> Variable | None:
        is_compiled = type(value).__module__.startswith("numba.") and type(value).__name__.endswith(
            "Dispatcher"
        )
        return Variable(name, _COMPILED) if is_compiled else None


VALUES = Dispatchers()


def _crashed_in_compiled_code(seen: Symptoms) -> bool:
    is_on_the_line = any(variable.kind == _COMPILED for variable in seen.scene.variables)
    return seen.has_crashed and is_on_the_line and seen.cause in (None, "heap-corruption")


ERRORS = KnownErrors(
    others=(
        Rule(
            "numba-out-of-bounds",
            (),
            "an index in a numba function is probably out of bounds, which numba does not check",
            "Compile it with `boundscheck=True`, or call its `.py_func`, to get an IndexError.",
            shown_by=_crashed_in_compiled_code,
        ),
    )
)
