"""What happened when a script of `%guard repro` was tried in a fresh process."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ScriptError:
    """An exception in the script."""

    name: str
    message: str


@dataclass(frozen=True)
class ScriptEnding:
    """How a script ended, if Python got to see it."""

    errors: list[ScriptError]  # the one that ended it, then those behind that


@dataclass(frozen=True)
class ScriptTrial:
    """One run of a script."""

    returncode: int | None  # None: it was still running at the limit
    ending: ScriptEnding | None
    output: str
    reads_files: bool = False  # it was run from the notebook's folder

    @property
    def errors(self) -> list[ScriptError]:
        return self.ending.errors if self.ending else []

    @property
    def survived(self) -> bool:
        return self.ending is not None and not self.ending.errors
