"""Hashes of statements, by which a resumed cell tells which of them the user has edited."""

from __future__ import annotations

import ast
import copy
from dataclasses import dataclass

import xxhash

from colabguard.code.loops import DEFINITIONS, Scope, statements_in


@dataclass(frozen=True)
class Statements:
    """The statements that a cell or a function had when a snapshot was taken."""

    digests: list[str]

    def knows(self, *, is_top_level: bool) -> bool:
        """Return whether an edit can be told at this depth. Old snapshots know less."""
        return True

    def has(self, node: ast.stmt) -> bool:
        """Return whether the statement was there as it is now, the bodies of its functions aside."""
        return digest(node) in self.digests


def digests_of(scope: Scope) -> list[str]:
    return sorted({digest(node) for node in statements_in(scope)})


def digest(node: ast.stmt) -> str:
    """Return a hash of a statement, without the bodies of the functions that it defines."""
    if any(isinstance(inner, DEFINITIONS) for inner in ast.walk(node)):
        node = copy.deepcopy(node)
        for inner in ast.walk(node):
            if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef):
                inner.body = [ast.Expr(ast.Constant(...))]
    return whole_digest(node)


def whole_digest(node: ast.stmt) -> str:
    return xxhash.xxh3_64_hexdigest(ast.unparse(node).encode(errors="replace"))
