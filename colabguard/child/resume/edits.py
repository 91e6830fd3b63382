"""Child process: what the user has edited since the run that is resumed.

No `def` runs again for that, as its defaults and decorators have state. Its function gets the new code.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from colabguard.child.kernel.output import say
from colabguard.code.loops import names_in
from colabguard.code.statements import digest
from colabguard.compat.bytecode import qualified_name


def refresh(functions: Iterable[FunctionType], outer: Iterable[CodeType], prefix: str = "") -> None:
    """Give each function the code that now stands under its name in `outer`."""
    by_name = defaultdict(list)
    for code in outer:
        for name, inner in _defined_in(code, prefix):
            by_name[name].append(inner)
    for function in functions:
        old = function.__code__
        found = by_name.get(qualified_name(function), [])
        fitting = [new for new in found if _form(new) == _form(old)]
        if len(fitting) == 1:
            function.__code__ = fitting[0]
        elif all(_body(new) != _body(old) for new in found) and any(
            old.co_freevars or _parameters(new) == _parameters(old)  # else its `def` runs again
            for new in found
        ):
            say(f"`{old.co_name}` was edited, but --resume goes on with the old one.")


def _defined_in(code: CodeType, prefix: str) -> Iterator[tuple[str, CodeType]]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name.isidentifier():
            name = prefix + inner.co_name
            yield name, inner
            yield from _defined_in(
                inner, f"{name}.<locals>." if inner.co_flags & inspect.CO_OPTIMIZED else f"{name}."
            )


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _form(code: CodeType) -> object:
    """Return the parts of a code object that a function's defaults and closure must agree with."""
    return code.co_name, _parameters(code), code.co_freevars


def _body(code: CodeType) -> object:
    return code.co_code, code.co_names, [each for each in code.co_consts if not isinstance(each, CodeType)]


def same_named_digests(key: str, statements: dict[str, ast.stmt]) -> list[str]:
    """Return the digests of the statements whose keys differ from `key` at most in their number.

    `statements` has the loops or the calls of one scope by their keys, which end in `#` and a number.
    """
    name = key.rpartition("#")[0]
    return [digest(node) for other, node in statements.items() if other.rpartition("#")[0] == name]


def has_kept_its_number(key: str, then: list[str] | None, now: list[str]) -> bool:
    """Return whether the key still means the same statement. One like it may have been added or removed."""
    index = int(key.rpartition("#")[2]) - 1
    if then is None or now[index] == then[index]:
        return True
    return len(now) == len(then) and now[index] not in then


def places_in(node: ast.AST, context: type = ast.Load) -> set[str]:
    """Return the names, attributes and items that a node reads, or uses in another `context`.

    An attribute is given as `.epochs` and an item as `['epochs']`, whatever holds them.
    """
    places = names_in(node, context)
    for inner in ast.walk(node):
        if isinstance(inner, ast.Attribute) and isinstance(inner.ctx, context):
            places.add(f".{inner.attr}")
        elif isinstance(inner, ast.Subscript) and isinstance(inner.ctx, context):
            places.add(f"[{ast.unparse(inner.slice)}]")
    return places
