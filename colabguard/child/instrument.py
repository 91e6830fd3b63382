"""Child process: rewrite the cell's top level, so that its loops can be counted and re-entered.

    for x in xs:               __guard__.enter(0)
        f(x)           ->      for x in __guard__.iterate(0, xs):
                                   __guard_line__[0] = 2
                                   f(x)

Every node keeps its line, and functions and classes are left alone.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from colabguard.diagnosis.secrets import is_secret_name
from colabguard.transfer.source.names import changed_by

GUARD, LINE, BOUND = "__guard__", "__guard_line__", "__guard_bound__"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Calls that wrap an iterable lazily. The first may be called through a module.
_LIBRARY_WRAPPERS = {"tqdm", "trange", "tqdm_notebook", "islice", "cycle"}
_BUILTIN_WRAPPERS = {"enumerate", "zip", "iter", "reversed", "map"}
_RISKY = (ast.Call, ast.Import, ast.ImportFrom, ast.Await, ast.MatMult)


class Wrapping(NamedTuple):
    """A statement that binds a lazy wrapper, such as a progress bar, around a loop's iterable."""

    statement: ast.stmt
    name: str
    value: ast.expr


@dataclass
class LoopSite:
    """A loop in the cell's text."""

    key: str  # the same after an edit of any loop's body
    header: str
    node: ast.For | ast.While
    # `bar = tqdm(...)` or `with tqdm(...) as bar` before `for x in bar` is part of entering the loop.
    wrapping: Wrapping | None = None
    reads: set[str] = field(default_factory=set)
    is_range: bool = False
    trains: bool = False
    entries: int = 0

    @property
    def opener(self) -> ast.stmt:
        return self.wrapping.statement if self.wrapping else self.node


def blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The statement lists directly inside a statement that run in its scope."""
    if not isinstance(node, _DEFINITIONS):
        for holder in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                if block := getattr(holder, name, None):
                    yield block


def names_in(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {
        name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, context)
    }


def _called(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return str(getattr(function, "id", None) or getattr(function, "attr", ""))


def _wraps(node: ast.AST) -> bool:
    builtin = getattr(getattr(node, "func", None), "id", "")
    return builtin in _BUILTIN_WRAPPERS or _called(node) in _LIBRARY_WRAPPERS


def _as_wrapping(node: ast.AST) -> Wrapping | None:
    target: ast.expr | None
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        target, value = node.targets[0], node.value
    elif isinstance(node, ast.With) and len(node.items) == 1:
        target, value = node.items[0].optional_vars, node.items[0].context_expr
    else:
        return None
    return Wrapping(node, target.id, value) if isinstance(target, ast.Name) and _wraps(value) else None


def _wrapping(loop: ast.For, earlier: list[ast.stmt], parent: ast.AST) -> Wrapping | None:
    wanted = names_in(loop.iter)
    for node in (*reversed(earlier), parent):
        opens = node is parent or isinstance(node, ast.Assign)
        if opens and (wrapping := _as_wrapping(node)) and wrapping.name in wanted:
            return wrapping
        wanted -= names_in(node, ast.Store)  # it is made anew here, by something that is not run again
        if any(
            names_in(inner) & wanted
            for inner in ast.walk(node)
            if isinstance(inner, ast.For) or _called(inner) == "next"
        ):
            break
    return None


def steps_optimizers(node: ast.AST) -> bool:
    """Is this `for opt in optimizers: opt.step()`, whose passes together make one step?"""
    if not isinstance(node, ast.For):
        return False
    inner = [each for statement in node.body for each in ast.walk(statement)]
    if any(isinstance(each, ast.For | ast.While) or _called(each) == "backward" for each in inner):
        return False
    items = names_in(node.target, ast.Store)
    return any(
        isinstance(each, ast.Attribute) and each.attr == "step" and names_in(each.value) & items
        for each in inner
    )


def find_loops(tree: ast.Module) -> list[LoopSite]:
    sites: list[LoopSite] = []
    seen: dict[str, int] = {}

    def visit(parent: ast.AST, block: list[ast.stmt], outer: str) -> None:
        for index, node in enumerate(block):
            key = outer
            if isinstance(node, ast.For | ast.While) and (not outer or _may_hold_steps(node)):
                name = f"{outer}/{ast.unparse(node.target) if isinstance(node, ast.For) else 'while'}"
                seen[name] = seen.get(name, 0) + 1
                key = f"{name}#{seen[name]}"
                site = LoopSite(key, "", node)
                if isinstance(node, ast.For):
                    site.header, site.wrapping = (
                        ast.unparse(node.iter),
                        _wrapping(node, block[:index], parent),
                    )
                    site.reads = names_in(node.iter)
                    if site.wrapping:
                        site.reads = (site.reads - {site.wrapping.name}) | names_in(site.wrapping.value)
                    site.is_range = _called(node.iter) == "range"
                sites.append(site)
            for inner in blocks(node):
                visit(node, inner, key)

    visit(tree, tree.body, "")
    return sites


def _may_hold_steps(loop: ast.For | ast.While) -> bool:
    """An inner loop that cannot is left alone, at full speed."""
    return _is_risky(*loop.body) and not steps_optimizers(loop)


def _is_risky(*nodes: ast.AST) -> bool:
    return any(isinstance(inner, _RISKY) for node in nodes for inner in ast.walk(node))


def code_at(source: str, where: ast.AST) -> Any:
    """A statement that has the position of `where`."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, where)
    return statement


def _pin(node: ast.expr, number: int, counts: bool = False) -> ast.expr:
    """Have a header's bounds and comprehensions keep the values that they had on entering."""
    if isinstance(node, ast.Constant | ast.Starred):
        return node
    if counts or isinstance(node, ast.ListComp):
        call: ast.Call = code_at(f"{GUARD}.pin({number}, {ast.unparse(node)!r})", node).value
        call.args.append(node)
        return call
    if isinstance(node, ast.Call) and (_wraps(node) or _called(node) == "range"):
        node.args = [_pin(argument, number, _called(node) in ("range", "trange")) for argument in node.args]
    return node


def _may_hold_secrets(node: ast.stmt, in_loop: bool) -> list[str]:
    """The variables that an assignment may load a secret into. In a loop, only a name is worth a look."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or not _is_risky(node):
        return []
    return sorted(name for name in changed_by(node) if not in_loop or is_secret_name(name))


def instrument(tree: ast.Module, sites: list[LoopSite], keep: set[ast.stmt]) -> None:
    """Adds to `keep` the statements that entering a loop needs, beside those of the loops in it."""
    numbers = {site.node: number for number, site in enumerate(sites)}
    openers = {site.opener: number for number, site in enumerate(sites)}

    def rewrite(block: list[ast.stmt], in_loop: bool) -> None:
        rewritten = []
        for node in block:
            for inner in blocks(node):
                rewrite(inner, in_loop or isinstance(node, ast.For | ast.AsyncFor | ast.While))
            added = []
            future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
            if not isinstance(node, _DEFINITIONS) and not future and _is_risky(node):
                added.append(code_at(f"{LINE}[0] = {node.lineno}", node))
            if node in openers:
                added.append(code_at(f"{GUARD}.enter({openers[node]})", node))
            replacement = node
            if isinstance(node, ast.For) and node in numbers:
                call = code_at(f"{GUARD}.iterate({numbers[node]})", node.iter).value
                call.args.append(_pin(node.iter, numbers[node]))
                if wrapping := sites[numbers[node]].wrapping:
                    _pin(wrapping.value, numbers[node])
                node.iter = call
            elif isinstance(node, ast.While) and node in numbers:
                test = code_at(f"{GUARD}.again({numbers[node]}) and ({GUARD}.seeking or 0)", node.test).value
                test.values[1].values[1], node.test = node.test, test
                replacement = code_at(f"with {GUARD}.repeating({numbers[node]}): pass", node)
                replacement.body = [node]
            if node in keep:
                keep.update([*added, replacement])
            rewritten += [*added, replacement]
            if node is not last and (names := _may_hold_secrets(node, in_loop)):
                rewritten.append(code_at(f"{BOUND}(*{names!r})", node))
        block[:] = rewritten

    last = tree.body[-1] if tree.body else None  # IPython may show its value
    rewrite(tree.body, in_loop=False)
