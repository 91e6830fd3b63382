"""A cell's code, and the text behind its file name."""

from __future__ import annotations

from dataclasses import dataclass

TIMED = "<timed exec>"  # the file name that %%time compiles under


@dataclass(frozen=True)
class Source:
    """The text behind a file name that exists only in the notebook's `linecache`."""

    text: str
    cell: int | None = None
    offset: int = 0  # lines that the editor shows above the text


@dataclass(frozen=True)
class Cell:
    """The code of one guarded cell.

    `python` is what runs. `program` is the Python inside any `%%time` around it.
    """

    filename: str
    number: int
    python: str
    program: str

    @property
    def program_file(self) -> str:
        return self.filename if self.program == self.python else TIMED
