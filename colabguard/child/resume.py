"""Child process: continue a cell from a snapshot, inside the loops where it was taken.

The statements before those loops have had their effect, which is in the snapshot, so they are
skipped. Each loop's iterable is evaluated again under the random state that it first had, and the
items that are done are drawn and dropped.
"""

from __future__ import annotations

import ast
import io
from collections.abc import Callable
from typing import Any

from colabguard.child.instrument import GUARD, LoopSite, blocks, code_at, names_in
from colabguard.child.loops import Loops, Randomness
from colabguard.model.errors import GuardError
from colabguard.transfer.names import needs_of

_ADVICE = "`%guard restore` puts the snapshot into your variables, and you can carry on from there."


class Resumption:
    def __init__(self, saved: dict[str, Any], namespace: dict[str, Any]) -> None:
        self._saved, self._namespace = saved, namespace
        self._path: list[LoopSite] = []
        self._remade: set[str] = set()

    def plan(self, tree: ast.Module, sites: list[LoopSite]) -> set[ast.stmt]:
        """The statements that must run on the way back into the loop. Raises if there is no way."""
        by_key = {site.key: site for site in sites}
        if any(entry.key not in by_key for entry, _ in self._saved["route"]):
            raise GuardError(
                f"Cannot resume: the loop that the snapshot was taken in is not in this cell. {_ADVICE}"
            )
        self._path = [by_key[entry.key] for entry, _ in self._saved["route"]]
        keep: set[ast.stmt] = {node for site in self._path for node in (site.node, site.lead) if node}
        self._remade = {name for site in self._path if site.lead for name in names_in(site.lead, ast.Store)}
        lost = set(self._saved["lost"]) - self._remade
        needs = needs_of(ast.unparse(self._path[-1].node))
        if stuck := sorted(lost & set(self._saved["iterators"]) & needs.required):
            raise GuardError(f"Cannot resume: a snapshot cannot hold the position of `{stuck[0]}`. {_ADVICE}")
        for node in tree.body:
            if _holds(node, self._path[-1].node):
                break
            # Code may have been fixed since, and a lock or a pool is as good as the one it replaces.
            remade = isinstance(node, ast.Assign) and bool(names_in(node, ast.Store) & lost)
            if remade or isinstance(
                node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef
            ):
                keep.add(node)
        return keep

    def rewrite(self, block: list[ast.stmt], keep: set[ast.stmt]) -> None:
        """After instrumenting: skip all but `keep` on the way to the innermost loop."""
        target = self._path[-1].node
        index, holder = next((index, node) for index, node in enumerate(block) if _holds(node, target))
        for earlier, node in enumerate(block[:index]):
            if node not in keep:
                block[earlier] = code_at(f"if not {GUARD}.seeking: pass", node)
                block[earlier].body = [node]  # type: ignore[attr-defined]
        if holder is target:
            return
        inner = next(inner for inner in blocks(holder) if any(_holds(node, target) for node in inner))
        if isinstance(holder, ast.If):
            test = code_at(f"{inner is holder.body} if {GUARD}.seeking else 0", holder.test).value
            test.orelse, holder.test = holder.test, test
        elif isinstance(holder, ast.With):
            for item in holder.items:
                self._reuse(item)
        elif inner is not getattr(holder, "body", None) or isinstance(holder, ast.AsyncFor):
            raise GuardError(f"Cannot resume: the loop is in a block that cannot be re-entered. {_ADVICE}")
        self.rewrite(inner, keep)

    def _reuse(self, item: ast.withitem) -> None:
        """Opening a file again would truncate it, and a new progress bar would start at 0."""
        name = getattr(item.optional_vars, "id", "")
        value = self._namespace.get(name)
        if isinstance(value, io.IOBase) or type(value).__module__.startswith("tqdm"):
            choice = code_at(f"{name} if {GUARD}.seeking else 0", item.context_expr).value
            choice.orelse, item.context_expr = item.context_expr, choice

    def start(self, loops: Loops, arrived: Callable[[], None]) -> None:
        disturbed = {name for entry, _ in self._saved["route"] for name in entry.names}
        for site in self._path:
            disturbed |= names_in(site.node.target, ast.Store) if isinstance(site.node, ast.For) else set()
        values = {name: self._namespace[name] for name in disturbed - self._remade if name in self._namespace}
        randomness = Randomness(self._namespace)

        def arrive() -> None:
            self._namespace.update(values)
            randomness.restore()
            arrived()

        loops.seek(self._saved["route"], arrive)


def _holds(node: ast.AST, target: ast.AST) -> bool:
    return any(inner is target for inner in ast.walk(node))
