"""Line magics, as IPython has turned them into Python."""

from __future__ import annotations

import ast
import re

_OUR_OPTION = re.compile(r"\s*ColabGuard\b")


def line_magic_in(statement: ast.stmt) -> tuple[str, str] | None:
    """Its name and its line, if that is all that the statement is."""
    match statement:
        case ast.Expr(
            ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(str(name)), ast.Constant(str(line))])
        ):
            return name, line
    return None


def is_our_magic(name: str, line: str) -> bool:
    """Is this one for the notebook's process, wherever the variables live?"""
    if name in ("load_ext", "reload_ext", "unload_ext"):
        return line.partition("#")[0].strip() == "colabguard"
    return name == "guard" or (name == "config" and _OUR_OPTION.match(line) is not None)
