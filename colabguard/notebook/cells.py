"""Notebook process: from a cell's text to the code that the child runs."""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager

from colabguard.code.cells import analyse, is_our_magic, line_magic_in
from colabguard.code.names import has_code, parse
from colabguard.model.cell import TIMED, Cell, Source
from colabguard.supervisor.evidence.sources import Sources

_MAGIC = re.compile(r"\s*%%guarded(\s|$)")


def lift_magic(lines: list[str]) -> list[str]:
    """Let comments, such as Colab's `#@title`, stand above the magic. No line changes its number."""
    for at, line in enumerate(lines):
        if _MAGIC.match(line):
            # IPython refuses a cell magic without a body, even if all it asks for is --help.
            body = [*lines[:at], *lines[at + 1 :]] or ["\n"]
            return [line.strip() + "\n", *body] if at or len(lines) == 1 else lines
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines


def _blank_lines(text: str) -> int:
    return text[: len(text) - len(text.lstrip())].count("\n")


def is_marked(text: str) -> bool:
    return bool(_MAGIC.match(lift_magic(text.splitlines(keepends=True) or [""])[0])) or bool(
        _MAGIC.match(text)
    )


class Magic(NamedTuple):
    """One of our line magics, at the top level of a cell."""

    name: str
    line: str


def split(text: str) -> list[str | Magic]:
    """Split a cell into the magics that must run in this process, and the code around them.

    The code keeps its line numbers. A magic that needs a variable is left to the child, and the code after it
    becomes a part of its own.
    """
    python = transformed(text) if re.search("guard", text, re.IGNORECASE) else ""
    lines = python.split("\n")
    parts = list[str | Magic]()
    start = 0
    for node in analyse(python).tree.body:
        magics = [line_magic_in(inner) for inner in ast.walk(node) if isinstance(inner, ast.stmt)]
        if any(is_our_magic(*magic) for magic in magics if magic):
            end = node.end_lineno or node.lineno
            here = Magic(*magics[0]) if magics[0] and _needs_no_variable(*magics[0]) else None
            code = "\n" * start + "\n".join(lines[start : node.lineno - 1 if here else end])
            parts += [f"{code}\npass"] if has_code(code) else []  # only a cell's last line shows its value
            parts += [here] if here else []
            start = end
    if not start:
        return [text]
    rest = "\n" * start + "\n".join(lines[start:])
    return [*parts, rest] if has_code(rest) else parts


def _needs_no_variable(name: str, line: str) -> bool:
    if name == "config":
        return not any(isinstance(node, ast.Name) for node in ast.walk(parse(line.partition("=")[2].strip())))
    return not re.search(r"[{$]", line)


def transformed(text: str) -> str:
    """Turn IPython's syntax into Python, without a shell's help.

    In a shell, whether a bare `ls` or `history` is a magic depends on the variables.
    """
    try:
        return str(TransformerManager().transform_cell(text))
    except SyntaxError:  # the child raises it again, as a plain cell would
        return text


def check_body(body: str) -> None:
    """Raise UsageError if the body of a `%%guarded` cell is empty, or has that magic again."""
    if not has_code(body):
        raise UsageError("%%guarded is a cell magic, but the cell body is empty.")
    if is_marked(body):
        raise UsageError("%%guarded cannot be nested: the cell is guarded already. Remove one of the two.")


def prepare(shell: Any, body: str, sources: Sources, *, is_marked: bool, transforms: bool) -> Cell:
    """Turn a cell's body into the `Cell` that the child runs, and add its text to `sources`.

    With `transforms`, this shell's own input transformers apply. A resident child has its own.
    """
    lines = body.replace("\r\n", "\n").split("\n")

    def transform(text: str) -> str:
        try:
            return str(shell.transform_cell(text)) if transforms else transformed(text)
        except SyntaxError:  # the child raises it again, as a plain cell would
            return text

    # The lines above the code are kept as comments, so that line numbers match the editor's.
    first = next((at for at, line in enumerate(lines) if has_code(line)), len(lines) - 1)
    above = [*["# %%guarded"] * is_marked, *(line.strip() for line in lines[:first])]
    code = "\n".join(lines[first:])
    python = "\n".join([*above, transform(code)])
    if above[:1] == [""]:  # or the child's shell would drop the blank lines
        python = f"#{python}"
    program = python
    number = int(shell.displayhook.prompt_count)
    if lines[first].strip() == "%%time":
        inner = "\n".join(lines[first + 1 :])
        program = transform(inner)
        sources.by_name[TIMED] = Source(program, number, len(above) + 1 + _blank_lines(inner))
    filename = shell.compile.cache(python, number, raw_code=python)
    sources.by_name[filename] = Source(python, number)
    return Cell(filename, number, python, program)
