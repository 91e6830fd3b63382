"""Child process: continue a cell from a snapshot, inside the loops where it was taken.

The statements before those loops have had their effect, which is in the snapshot, so they are
skipped, except for assignments that the user has edited since. Each loop's iterable is evaluated
again under the random state that it first had, and the items that are done are drawn and dropped.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from colabguard.child.instrument import GUARD, LoopSite, blocks, code_at, names_in
from colabguard.child.kernel.output import say
from colabguard.child.resume import data_order
from colabguard.child.resume.support import layers_of, resume_support
from colabguard.model.errors import GuardError
from colabguard.model.position import Route
from colabguard.transfer.source.names import assigned_attributes, bound_by, needs_of, parse

_ADVICE = "`%guard restore` puts the snapshot into your variables, and you can carry on from there."
_OTHER_DATA = (
    "the first batch after the snapshot is not the one that the earlier run drew, so items may be left out "
    "or repeated. Unless you changed the data, look for a split or a shuffle without a seed, or for a loop "
    "over something that its own body changes."
)


def what_resuming_needs(program: str, variables: dict[str, Any]) -> dict[str, Any]:
    """For a snapshot to hold, beside the route into the loop."""
    return {
        "iterators": [name for name, value in variables.items() if issubclass(type(value), Iterator)],
        "statements": list(map(_digest, parse(program).body)),
        "modes": {name: [part.training for part in parts] for name, parts in _models(variables).items()},
    }


def _digest(statement: ast.stmt) -> str:
    return xxhash.xxh3_64_hexdigest(ast.unparse(statement).encode(errors="replace"))


def _models(variables: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: layers for name, value in variables.items() if (layers := layers_of(value))}


class Seek(NamedTuple):
    """What the instrumented loops need, to get back to where a snapshot was taken."""

    route: Route
    arrive: Callable[[], None]  # to call there
    check_item: Callable[[LoopSite, object], bool] | None  # gets the items after that, until it returns True


class Resumption:
    """Rewrites a cell so that it continues from a snapshot. `saved` is what the snapshot holds for that."""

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
        keep: set[ast.stmt] = {node for site in self._path for node in (site.node, site.opener)}
        self._remade = {site.wrapping.name for site in self._path if site.wrapping}
        lost = set(self._saved["lost"]) - self._remade
        needs = needs_of(ast.unparse(self._path[-1].node))
        if stuck := sorted(lost & set(self._saved["iterators"]) & needs.required):
            raise GuardError(f"Cannot resume: a snapshot cannot hold the position of `{stuck[0]}`. {_ADVICE}")
        reworked = _reworked(tree)
        for node in tree.body:
            if _holds(node, self._path[-1].node):
                break
            # Code may have been fixed since, and a lock or a pool is as good as the one it replaces.
            remade = isinstance(node, ast.Assign) and bool(names_in(node, ast.Store) & lost)
            defined = _defined_by(node)
            if remade or (defined and defined.isdisjoint(reworked)):
                keep.add(node)
            elif node not in keep and self._is_edited(node):
                self._take_edit(node, keep)
        return keep

    def _is_edited(self, node: ast.stmt) -> bool:
        earlier = self._saved.get("statements")
        return earlier is not None and _digest(node) not in earlier

    def _take_edit(self, node: ast.stmt, keep: set[ast.stmt]) -> None:
        """`EPOCHS = 6` takes effect. `model = Net(64)` would throw the snapshot's work away."""
        names = names_in(node, ast.Store)
        if isinstance(node, ast.Assign) and (_is_literal(node.value) or names.isdisjoint(self._namespace)):
            keep.add(node)
            self._remade |= names
            for site, (entry, _) in zip(self._path, self._saved["route"], strict=True):
                entry.names = {name: value for name, value in entry.names.items() if name not in names}
                pins = (entry.pins or {}).items()
                entry.pins = {text: value for text, value in pins if not names & names_in(parse(text))}
                entry.range = None if names & site.reads else entry.range
        else:
            say(f"line {node.lineno} was edited, but --resume does not run it: it is above the loop.")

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
        reusable = any(support.survives_resuming(value) for support in resume_support())
        if reusable and name not in self._remade:
            choice = code_at(f"{name} if {GUARD}.seeking else 0", item.context_expr).value
            choice.orelse, item.context_expr = item.context_expr, choice

    def start(self, next_item: dict[str, str]) -> Seek:
        """`next_item` has a loop's key, and the fingerprint of what it drew after the snapshot."""
        self._restore_modes()
        disturbed = {name for entry, _ in self._saved["route"] for name in entry.names}
        for site in self._path:
            disturbed |= names_in(site.node.target, ast.Store) if isinstance(site.node, ast.For) else set()
        roots = [value for entry, _ in self._saved["route"] for value in entry.names.values()]
        behind = data_order.behind(roots, self._namespace)
        disturbed |= data_order.globals_written_by(behind, self._namespace)
        values = {name: self._namespace[name] for name in disturbed - self._remade if name in self._namespace}
        randomness, put_back = (
            data_order.random_state(self._namespace, roots),
            data_order.keep_as_they_are(behind),
        )

        def compare(site: LoopSite, item: object) -> bool:
            if site.key in next_item and next_item[site.key] != data_order.fingerprint(item):
                say(_OTHER_DATA)
            return site.key in next_item

        def arrive() -> None:
            self._namespace.update(values)
            data_order.set_random_state(randomness)
            put_back()

        return Seek(self._saved["route"], arrive, compare if next_item else None)

    def _restore_modes(self) -> None:
        """The `model.train()` above the loop is skipped, and the user may have evaluated since."""
        for name, parts in _models(self._namespace).items():
            if len(modes := self._saved.get("modes", {}).get(name, ())) == len(parts):
                for part, training in zip(parts, modes, strict=True):
                    part.training = training


def _defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {bound_by(alias) for alias in node.names}
    return {node.name} if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else set()


def _reworked(tree: ast.Module) -> set[str]:
    """What running a `def` or an import again would undo: `f = partial(f, 1)`, or `f.calls = 0`."""
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    assigned = (names_in(node, ast.Store) for node in tree.body if not _defined_by(node))
    return {chain[0] for chain in assigned_attributes(tree) if chain[0] in functions}.union(*assigned)


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(inner, ast.Name) for inner in ast.walk(node))


def _holds(node: ast.AST, target: ast.AST) -> bool:
    return any(inner is target for inner in ast.walk(node))
