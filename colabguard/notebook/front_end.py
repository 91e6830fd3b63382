"""Notebook process: front ends that differ from Jupyter's, and the files in js/ that a page loads."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colabguard.model.events import Message
from colabguard.plugins.discovery import ExtensionPoint
from colabguard.supervisor.listener import Answer


class Requests(ABC):
    """A front end's own requests from one cell, whose replies must find their way back to the child."""

    @abstractmethod
    def note(self, message: Message) -> None:
        """Sees each message on its way to the front end, and may change its metadata."""

    @abstractmethod
    def pass_replies(self, answer: Answer) -> None:
        """Called many times a second. It must not wait."""


class FrontEnd(ABC):
    """A hosted front end, such as Colab's. A library provides it as `FRONT_END`.

    Under one, the view is plain HTML, and the working folder does not tell one notebook from another.
    """

    @abstractmethod
    def hosts(self, shell: Any) -> bool:
        """Is this shell its own?"""

    @abstractmethod
    def requests(self, kernel: Any, note_secret: Callable[[str], None]) -> Requests:
        """For one cell."""


front_ends = ExtensionPoint[FrontEnd]("FRONT_END", without_it="A guarded cell gets no replies from {}")


def is_hosted(shell: Any) -> bool:
    return any(front_end.hosts(shell) for front_end in front_ends())


@functools.cache
def asset(name: str) -> str:
    package = Path(__file__).parents[1]
    folder = package / "js" if (package / "js").is_dir() else package.parent / "js"
    return (folder / name).read_text(encoding="utf-8")


def styled(html: str) -> str:
    """On Colab each cell's output is a page of its own, so each view brings its style."""
    return f"<style>{asset('widget.css')}</style>{html}"
