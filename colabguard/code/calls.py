"""Child process: the call that a frame is in the middle of, and whether it can be taken up again."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from colabguard.code import frames
from colabguard.code.loops import Scope, blocks, called, holds, statements_in

_DECIDE = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SIMPLE = (ast.Expr, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.If)


class CallSite(NamedTuple):
    """A call in the text of the cell, or of a function."""

    key: str  # the same after an edit of its arguments
    node: ast.Call
    statement: ast.stmt


def find_calls(scope: Scope) -> Iterator[CallSite]:
    """Yield the calls whose statement can run again around their result.

    Such a statement has decided and called nothing before the call.
    """
    counts: dict[str, itertools.count[int]] = {}
    for statement in statements_in(scope):
        if isinstance(statement, _SIMPLE):
            root = _evaluated_by(statement)
            for call in _first_calls(root) if root else ():
                name = called(call)
                yield CallSite(f"{name}#{next(counts.setdefault(name, itertools.count(1)))}", call, statement)


def _first_calls(node: ast.AST) -> Iterator[ast.Call]:
    """Yield the first call to be made, and those around it, whose arguments are then not evaluated again."""
    if isinstance(node, ast.Call):
        yield node
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Dict):
        parts = [part for entry in zip(node.keys, node.values, strict=True) for part in entry if part]
    for part in () if isinstance(node, _DECIDE) else parts:
        if any(isinstance(inner, ast.Call) for inner in ast.walk(part)):
            yield from _first_calls(part)
            return


def operand_before(site: CallSite) -> str | None:
    """Return an attribute or an item that the statement has read before the call, and holds on to."""
    start = site.node.lineno, site.node.col_offset
    callees = {
        inner
        for call in ast.walk(site.statement)
        if isinstance(call, ast.Call)
        for inner in ast.walk(call.func)
    }
    for node in ast.walk(_evaluated_by(site.statement) or site.node):
        if (
            isinstance(node, ast.Attribute | ast.Subscript)
            and node not in callees
            and (node.lineno, node.col_offset) < start
        ):
            return ast.unparse(node)
    return None


def _evaluated_by(statement: ast.stmt) -> ast.expr | None:
    return statement.test if isinstance(statement, ast.If) else getattr(statement, "value", None)


def calls_at(frame: types.FrameType, scope: Scope) -> list[CallSite]:
    """Return the call that the frame is in. Python 3.10 knows only the line, which may have several."""
    sites = find_calls(scope)
    if positions := getattr(frame.f_code, "co_positions", None):
        _, line, _, column = next(itertools.islice(positions(), frame.f_lasti // 2, None))
        if column is not None:
            return [
                site for site in sites if (site.node.end_lineno, site.node.end_col_offset) == (line, column)
            ]
    return [site for site in sites if site.node.lineno <= frame.f_lineno <= (site.node.end_lineno or 0)]


def loops_around(site: CallSite, scope: Scope) -> int:
    loops = (node for node in statements_in(scope) if isinstance(node, ast.For | ast.AsyncFor | ast.While))
    return sum(any(holds(node, site.node) for block in blocks(loop) for node in block) for loop in loops)


def leads_to_library_loop(code: types.CodeType) -> bool:
    """Return whether this is our hook on a library's loop, or a library's wrapper that may lead to it.

    Such a wrapper passes its arguments on, so it can be called again without knowing what it was given.
    Unsloth puts one around `train`.
    """
    takes_anything = code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS
    return takes_anything and not frames.is_users_code(code)


def callee_of(call: ast.Call, scope: dict[str, Any], variables: Mapping[str, Any], receiver: object) -> Any:
    """Return the plain function behind a call, found without calling anything. This may raise any error.

    `receiver` is the first argument that the function got, which stands in for `Trainer(...)` or `super()`.
    """
    target = call.func
    if not any(isinstance(inner, ast.Call) for inner in ast.walk(target)):
        found = eval(compile(ast.Expression(target), "<callee>", "eval"), scope, dict(variables))
    elif isinstance(target, ast.Attribute):
        owner = super(variables["__class__"], receiver) if called(target.value) == "super" else receiver
        found = getattr(owner, target.attr)
    else:
        raise LookupError(ast.unparse(target))
    while type(found) is functools.partial:
        found = found.func
    if type(found) is types.MethodType:
        return found.__func__
    return found if type(found) is types.FunctionType else type(found).__call__
