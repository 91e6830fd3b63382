"""Notebook process: from the text under %%guarded to the code that the child runs."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.error import UsageError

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


def prepare(shell: Any, body: str, sources: Sources) -> Cell:
    lines = body.replace("\r\n", "\n").split("\n")
    first = next(
        (at for at, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), None
    )
    if first is None:
        raise UsageError("%%guarded is a cell magic, but the cell body is empty.")
    if _MAGIC.match(lines[first]):
        raise UsageError("%%guarded cannot be nested: the cell is guarded already. Remove one of the two.")
    code = "\n".join(lines[first:])
    # The lines above the code are kept as comments, so that line numbers match the editor's.
    above = ["# %%guarded", *(line.strip() for line in lines[:first])]
    try:
        python = program = "\n".join([*above, shell.transform_cell(code)])
    except SyntaxError:  # the child raises it again, as a plain cell would
        python = program = "\n".join([*above, code])
    number = int(shell.displayhook.prompt_count)
    if lines[first].strip() == "%%time":
        inner = "\n".join(lines[first + 1 :])
        program = shell.transform_cell(inner)
        sources.by_name[TIMED] = Source(program, number, len(above) + 1 + _blank_lines(inner))
    filename = shell.compile.cache(python, number, raw_code=python)
    sources.by_name[filename] = Source(python, number)
    return Cell(filename, number, python, program)
