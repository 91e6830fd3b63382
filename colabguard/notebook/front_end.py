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
        """Look at a message before it goes to the front end. This may change its metadata."""

    @abstractmethod
    def pass_replies(self, answer: Answer) -> None:
        """Pass the front end's replies that have arrived to `answer`.

        This is called many times a second, and must not wait.
        """


class FrontEnd(ABC):
    """A hosted front end, such as Colab's. A library provides it as `FRONT_END`.

    Under one, the view is plain HTML, and the working folder does not tell one notebook from another.
    """

    @abstractmethod
    def hosts(self, shell: Any) -> bool:
        """Return whether this shell belongs to the front end."""

    @abstractmethod
    def requests(self, kernel: Any, note_secret: Callable[[str], None]) -> Requests:
        """Return a new tracker of the front end's requests from one cell."""


front_ends = ExtensionPoint[FrontEnd]("FRONT_END", without_it="A guarded cell gets no replies from {}")


def is_hosted(shell: Any) -> bool:
    return any(front_end.hosts(shell) for front_end in front_ends())


@functools.cache
def asset(name: str) -> str:
    package = Path(__file__).parents[1]
    folder = package / "js" if (package / "js").is_dir() else package.parent / "js"
    return (folder / name).read_text(encoding="utf-8")


def styled(html: str) -> str:
    """Return the HTML with the style sheet before it.

    On Colab each cell's output is a page of its own, so each view brings its style.
    """
    return f"<style>{asset('widget.css')}</style>{html}"
