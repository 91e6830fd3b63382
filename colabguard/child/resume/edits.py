"""Child process: what the user has edited since the run that is resumed.

No `def` runs again for that, as its defaults and decorators have state. Its function gets the new code.
"""

from __future__ import annotations

import ast
import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

import xxhash

from colabguard.child.kernel.output import say
from colabguard.child.program.sites import DEFINITIONS, Scope, statements_in


def digests_of(scope: Scope) -> list[str]:
    return sorted({digest(node) for node in statements_in(scope)})


def is_edited(node: ast.stmt, digests: list[str]) -> bool:
    """Other than in the body of a function."""
    return digest(node) not in digests and _hash(node) not in digests  # the second, up to format 3


def digest(node: ast.stmt) -> str:
    if any(isinstance(inner, DEFINITIONS) for inner in ast.walk(node)):
        node = copy.deepcopy(node)
        for inner in ast.walk(node):
            if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef):
                inner.body = [ast.Expr(ast.Constant(...))]
    return _hash(node)


def _hash(node: ast.stmt) -> str:
    return xxhash.xxh3_64_hexdigest(ast.unparse(node).encode(errors="replace"))


def qualified_name(function: FunctionType) -> str:
    """That of its code, which `functools.wraps` does not change. Python 3.10 has none."""
    return getattr(function.__code__, "co_qualname", function.__qualname__)


def refresh(functions: Iterable[FunctionType], outer: Iterable[CodeType], prefix: str = "") -> None:
    """Give each function the code that now stands under its name in `outer`."""
    by_name = defaultdict(list)
    for code in outer:
        for name, inner in _defined_in(code, prefix):
            by_name[name].append(inner)
    for function in functions:
        old, found = function.__code__, by_name.get(qualified_name(function), [])
        same = [new for new in found if (new.co_code, new.co_names) == (old.co_code, old.co_names)]
        if len(found) == 1 and _form(found[0]) == _form(old):
            function.__code__ = found[0]
        elif found and not same and old.co_freevars:
            say(f"`{old.co_name}` was edited, but --resume goes on with the old one.")


def _defined_in(code: CodeType, prefix: str) -> Iterator[tuple[str, CodeType]]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name.isidentifier():
            name = prefix + inner.co_name
            yield name, inner
            yield from _defined_in(
                inner, f"{name}.<locals>." if inner.co_flags & inspect.CO_OPTIMIZED else f"{name}."
            )


def _form(code: CodeType) -> object:
    """What a function's defaults and closure must agree with."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, parameters, code.co_freevars
