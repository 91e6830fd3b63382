"""Child process: rewrite a cell or a function, so that its loops can be counted and re-entered.

    for x in xs:               __guard__.enter(0)
        f(x)           ->      for x in __guard__.iterate(0, xs):
                                   __guard_line__[0] = 2
                                   f(x)

Every node keeps its line, and the functions and classes within are left alone.
"""

from __future__ import annotations

import ast
from collections import Counter
from typing import Any

from colabguard.code.loops import DEFINITIONS, LoopSite, Scope, blocks, called, is_risky, wraps
from colabguard.code.names import changed_by
from colabguard.secrets.recognise import is_secret_name

GUARD = "__guard__"
LINE = "__guard_line__"
BOUND = "__guard_bound__"
DEFINED = "__guard_defined__"
BEGINS = "__guard_begins__"
COMMAND_ENDED = "__guard_command_ended__"
SEEKER = f"{GUARD}.seeker"
SEEKING = f"{SEEKER}.is_active"
BRINGS_CODE = (*DEFINITIONS, ast.Import, ast.ImportFrom)
_LOOK_AT_ITEMS = ("map", "cycle", "reversed")  # the other wrappers pass each item on unseen
_EVALUATED_AGAIN = (ast.Constant, ast.Starred, ast.Lambda, ast.GeneratorExp)


def code_at(source: str, where: ast.AST) -> Any:
    """Parse a statement, and give it the position of `where`."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, where)
    return statement


class _HeaderValues:
    """A rewriter that has each part of a loop's header keep the value that it had on entering.

    The header may read progress, as `folds[len(done):]` does, so it must not be evaluated again.
    """

    def __init__(self, site: LoopSite) -> None:
        self._site = site
        self._seen = Counter[str]()
        self.wrapping_is_source = False

    def around(self, node: ast.expr, *, is_source: bool) -> ast.expr:
        """Return a part of the header, wrapped so that its value is kept where that is possible.

        `is_source` says that nothing between this part and the loop looks at its items.
        """
        if isinstance(node, ast.Name) and self._site.wrapping and node.id == self._site.wrapping.name:
            self.wrapping_is_source = is_source
            return node
        binds = any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))
        if binds or isinstance(node, _EVALUATED_AGAIN) or called(node) == "super":
            return node
        text = ast.unparse(node)
        if isinstance(node, ast.Call):  # it may give an iterator, and then has to be made again
            passes_on = is_source and wraps(node) and called(node) not in _LOOK_AT_ITEMS
            node.args = [self.around(argument, is_source=passes_on) for argument in node.args]
            for keyword in node.keywords:
                keyword.value = self.around(keyword.value, is_source=passes_on)
            if wraps(node):
                return node
            if isinstance(node.func, ast.Attribute):
                node.func.value = self.around(node.func.value, is_source=False)
        self._seen[text] += 1
        part = self._site.number, text if self._seen[text] == 1 else f"{text}  # {self._seen[text]}"
        is_made = any(isinstance(inner, ast.Call) for inner in ast.walk(node))
        call: Any = code_at(
            f"{GUARD}.header_value(*{part!r}, None if {GUARD}.has_saved_value{part!r} else 0, "
            f"{is_source}, {is_made})",
            node,
        ).value
        call.args[1].orelse = node
        kept: ast.expr = call
        return kept


def _follow(site: LoopSite) -> ast.stmt:
    """Instrument a loop's header, and return the statement that takes the loop's place."""
    loop = site.node
    if isinstance(loop, ast.For):
        header = _HeaderValues(site)
        call = code_at(f"{GUARD}.iterate({site.number})", loop.iter).value
        call.args.append(header.around(loop.iter, is_source=True))
        if site.wrapping:
            header.around(site.wrapping.value, is_source=header.wrapping_is_source)
        loop.iter = call
        return loop
    test = code_at(f"{GUARD}.again({site.number}) and ({SEEKING} or 0)", loop.test).value
    test.values[1].values[1] = loop.test
    loop.test = test
    around: ast.With = code_at(f"with {GUARD}.repeating({site.number}): pass", loop)
    around.body = [loop]
    return around


def _may_hold_secrets(node: ast.stmt, in_loop: bool) -> list[str]:
    """Return the variables that an assignment may load a secret into.

    In a loop, only one that is named like a secret is worth a look.
    """
    if not isinstance(node, ast.Assign | ast.AnnAssign) or not is_risky(node):
        return []
    return sorted(name for name in changed_by(node) if not in_loop or is_secret_name(name))


def _shell_command(node: ast.stmt) -> str | None:
    """Return what to call a `!command`, or None for another statement.

    Only a script's name is used, as the other words may hold a secret.
    """
    match node:
        case ast.Expr(
            ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), "system"), [ast.Constant(str(line))])
        ):
            scripts = [word for word in line.split() if "=" not in word and word.endswith((".py", ".sh"))]
            return f"`{scripts[-1]}`" if scripts else f"The command in line {node.lineno}"
    return None


def instrument(scope: Scope, sites: list[LoopSite], keep: set[ast.stmt]) -> None:
    """Rewrite a scope in place. `keep` gains the new statements that go with those in it."""
    in_cell = isinstance(scope, ast.Module)
    by_loop: dict[ast.stmt, LoopSite] = {site.node: site for site in sites}
    by_opener = {site.opener: site for site in sites}

    def rewrite(block: list[ast.stmt], in_loop: bool) -> None:
        rewritten = []
        has_new_code = False
        for node in block:
            for inner in blocks(node):
                rewrite(inner, in_loop or isinstance(node, ast.For | ast.AsyncFor | ast.While))
            added = []
            if isinstance(node, BRINGS_CODE):
                has_new_code = not in_loop
            elif has_new_code and is_risky(node):
                has_new_code = False
                defined = code_at(f"{DEFINED}()", node)
                keep.add(defined)
                added.append(defined)
            future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
            if in_cell and not isinstance(node, DEFINITIONS) and not future and is_risky(node):
                added.append(code_at(f"{LINE}[0] = {node.lineno}", node))
                added += [] if in_loop or isinstance(node, BRINGS_CODE) else [code_at(f"{BEGINS}()", node)]
            if node in by_opener:
                added.append(code_at(f"{GUARD}.enter({by_opener[node].number})", node))
            replacement = _follow(by_loop[node]) if node in by_loop else node
            if node in keep:
                keep.update([*added, replacement])
            rewritten += [*added, replacement]
            if in_cell and (command := _shell_command(node)) is not None:
                rewritten.append(code_at(f"{COMMAND_ENDED}({command!r})", node))
            if in_cell and node is not last and (names := _may_hold_secrets(node, in_loop)):
                rewritten.append(code_at(f"{BOUND}(*{names!r})", node))
        if has_new_code and block is not scope.body:  # as in `try: import mine`
            rewritten.append(code_at(f"{DEFINED}()", block[-1]))
        block[:] = rewritten

    last = scope.body[-1] if scope.body else None  # IPython may show its value
    rewrite(scope.body, in_loop=False)
