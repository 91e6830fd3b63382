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
from typing import Any

GUARD, LINE = "__guard__", "__guard_line__"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_WRAPPERS = {
    "tqdm",
    "trange",
    "tqdm_notebook",
    "enumerate",
    "zip",
    "iter",
    "islice",
    "cycle",
    "reversed",
    "map",
}
_RISKY = (ast.Call, ast.Import, ast.ImportFrom, ast.Await, ast.MatMult)


@dataclass
class LoopSite:
    """A loop in the cell's text."""

    key: str  # the same after an edit of any loop's body
    header: str
    node: ast.For | ast.While
    lead: ast.Assign | None  # `bar = tqdm(...)` before `for x in bar`, which is part of entering it
    reads: set[str] = field(default_factory=set)
    is_range: bool = False
    trains: bool = False
    entries: int = 0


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


def _lead(loop: ast.For, earlier: list[ast.stmt]) -> ast.Assign | None:
    wanted = names_in(loop.iter)
    for node in reversed(earlier):
        if (
            isinstance(node, ast.Assign)
            and _called(node.value) in _WRAPPERS
            and names_in(node, ast.Store) & wanted
        ):
            return node
        if any(
            names_in(inner) & wanted
            for inner in ast.walk(node)
            if isinstance(inner, ast.For) or _called(inner) == "next"
        ):
            break
    return None


def find_loops(tree: ast.Module) -> list[LoopSite]:
    sites: list[LoopSite] = []
    seen: dict[str, int] = {}

    def visit(block: list[ast.stmt], outer: str) -> None:
        for index, node in enumerate(block):
            key = outer
            # An inner loop that calls nothing can hold no step, and is left at full speed.
            if isinstance(node, ast.For | ast.While) and (not outer or _is_risky(*node.body)):
                name = f"{outer}/{ast.unparse(node.target) if isinstance(node, ast.For) else 'while'}"
                seen[name] = seen.get(name, 0) + 1
                key = f"{name}#{seen[name]}"
                site = LoopSite(key, "", node, None)
                if isinstance(node, ast.For):
                    site.header, site.lead = ast.unparse(node.iter), _lead(node, block[:index])
                    site.reads = names_in(node.iter)
                    if site.lead:
                        site.reads = (site.reads - names_in(site.lead, ast.Store)) | names_in(site.lead)
                    site.is_range = _called(node.iter) == "range"
                sites.append(site)
            for inner in blocks(node):
                visit(inner, key)

    visit(tree.body, "")
    return sites


def _is_risky(*nodes: ast.AST) -> bool:
    return any(isinstance(inner, _RISKY) for node in nodes for inner in ast.walk(node))


def code_at(source: str, where: ast.AST) -> Any:
    """A statement that has the position of `where`."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, where)
    return statement


def instrument(tree: ast.Module, sites: list[LoopSite], keep: set[ast.stmt]) -> None:
    """Adds to `keep` the statements that entering a loop needs, beside those of the loops in it."""
    numbers = {site.node: number for number, site in enumerate(sites)}
    openers = {site.lead or site.node: number for number, site in enumerate(sites)}

    def rewrite(block: list[ast.stmt]) -> None:
        rewritten = []
        for node in block:
            for inner in blocks(node):
                rewrite(inner)
            added = []
            future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
            if not isinstance(node, _DEFINITIONS) and not future and _is_risky(node):
                added.append(code_at(f"{LINE}[0] = {node.lineno}", node))
            if node in openers:
                added.append(code_at(f"{GUARD}.enter({openers[node]})", node))
            replacement = node
            if isinstance(node, ast.For) and node in numbers:
                call = code_at(f"{GUARD}.iterate({numbers[node]})", node.iter).value
                call.args.append(node.iter)
                node.iter = call
            elif isinstance(node, ast.While) and node in numbers:
                test = code_at(f"{GUARD}.again({numbers[node]}) and ({GUARD}.seeking or 0)", node.test).value
                test.values[1].values[1], node.test = node.test, test
                replacement = code_at(f"with {GUARD}.repeating({numbers[node]}): pass", node)
                replacement.body = [node]
            if node in keep:
                keep.update([*added, replacement])
            rewritten += [*added, replacement]
        block[:] = rewritten

    rewrite(tree.body)
