"""Notebook process: the text of the notebook's cells, and frames put in terms of them."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
from collections.abc import Sequence
from typing import Any

from colabguard.code.origins import OURS, is_local_file
from colabguard.compat.frames import function_name
from colabguard.model.cell import Cell, Source
from colabguard.model.report import Frame
from colabguard.supervisor.waiting import unless_stalled


def _key(text: str) -> str:
    return "\n".join(text.splitlines()).strip()


class Sources:
    """The cells' texts, by the file names that their code was compiled under."""

    def __init__(self) -> None:
        self.by_name: dict[str, Source] = {}
        self._numbers: dict[str, int] = {}
        self._history = 0
        self._seen: set[str] = set()

    def update(self, history: Sequence[str]) -> None:
        """Find the files that new cells were compiled under.

        Each kernel names a cell's file in its own way, so cells are recognised by their text.
        """
        self._numbers.update((_key(history[number]), number) for number in range(self._history, len(history)))
        self._history = len(history)
        for name in linecache.cache.keys() - self._seen:
            self._seen.add(name)
            entry: Any = linecache.cache.get(name, ())
            if len(entry) == 4 and name not in self.by_name:
                text = "".join(entry[2])
                if text.strip() and _key(text) in self._numbers:
                    self.by_name[name] = Source(text, self._numbers[_key(text)])

    def editor_text(self, cell: Cell) -> str:
        """Return the cell's program, on the lines that the editor shows it on."""
        source = self.by_name[cell.program_file]
        return "\n" * source.offset + source.text

    def frame(self, frame: Frame) -> Frame:
        frame = dataclasses.replace(frame, function=function_name(frame.function))
        if source := self.by_name.get(frame.file):
            text = "".join(source.text.split("\n")[frame.line - 1 : frame.line])
            return Frame(
                f"Cell [{source.cell}]", frame.line + source.offset, frame.function, text.strip()[:500]
            )
        own = is_local_file(frame.file)
        try:  # the user's own files may lie on Drive
            text = unless_stalled(lambda: _line_of(frame, check=True)) if own else _line_of(frame)
        except TimeoutError:
            text = ""
        return dataclasses.replace(
            frame, file=_shorten(frame.file), source=text.strip()[:500], library=not own
        )

    def stack(self, frames: list[Frame]) -> list[Frame]:
        """Return a stack in terms of cells, less the frames of the kernel, colabguard or a fork's parent."""
        return [self.frame(frame) for frame in frames[_start_of(frames) :] if not frame.file.startswith(OURS)]


def _start_of(frames: list[Frame]) -> int:
    """Return the index at which the part of a stack that is worth showing begins."""

    def find(ending: str) -> list[int]:
        return [at for at, frame in enumerate(frames) if f"{frame.file}:{frame.function}".endswith(ending)]

    if forks := find("multiprocessing/process.py:_bootstrap"):
        return forks[-1] + 1
    if cells := find("interactiveshell.py:run_code"):
        return cells[0] + 1
    # Outside the cell's code: in a transfer, say.
    return max((at for at, frame in enumerate(frames) if frame.file == f"{OURS}child/runner.py"), default=0)


def _line_of(frame: Frame, *, check: bool = False) -> str:
    if check:
        linecache.checkcache(frame.file)
    readable = frame.file in linecache.cache or os.path.isfile(frame.file)
    return linecache.getline(frame.file, frame.line) if readable else ""


def _shorten(path: str) -> str:
    """Return a path relative to its package, the standard library, the working folder or `~`.

    A report gets pasted into forums, and should not name anyone's home folder.
    """
    if "-packages/" in path:
        return path.rpartition("-packages/")[2]
    bases = [os.path.dirname(os.__file__)]
    with contextlib.suppress(OSError):  # the folder may have been deleted
        bases.append(os.getcwd())
    for base in bases:
        if path.startswith(base + "/"):
            return path[len(base) + 1 :]
    home = os.path.expanduser("~/")
    return "~/" + path.removeprefix(home) if path.startswith(home) else path
