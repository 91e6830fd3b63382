"""Notebook process: collect the secrets of the notebook's cells, variables, environment and files."""

from __future__ import annotations

import contextlib
import os
from urllib.parse import quote

from colabguard.code.cells import analyse
from colabguard.model.secret import CertainSecrets
from colabguard.secrets import recognise
from colabguard.secrets.collect import MOST_FILES, Mention, in_files, mentions_in
from colabguard.secrets.mask import redact_text
from colabguard.supervisor.waiting import unless_stalled
from colabguard.transfer import process_settings
from colabguard.transfer.namespace import Namespace


class NotebookSecrets:
    """Keeps the namespace's collection of secrets up to date, and hides them in text."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.collection = namespace.secrets
        self._files: dict[Mention, None] = {}

    def note_code(self, python: str) -> None:
        self.collection.note_code(python, analyse(python).tree)
        self._files |= dict.fromkeys(mentions_in(python))

    def note_earlier_answers(self, history: list[str]) -> None:
        """Add what the cells from before colabguard was loaded have asked the user or the front end for."""
        names: set[str] = set()
        for python in history:
            names -= analyse(python).assigns
            names.update(recognise.asked_for_in(python))
        for name in sorted(names):
            if type(answer := self._namespace.globals.get(name, os.environ.get(name))) is str:
                self.collection.add_answer(answer)

    def read_files(self) -> None:
        """Add the secrets in the files that the cells name."""
        if mentions := list(self._files)[-MOST_FILES:]:
            with contextlib.suppress(TimeoutError):
                self.collection.add(unless_stalled(lambda: in_files(mentions, self._namespace.globals)))

    def _look_around(self) -> None:
        self.collection.look_at([*os.environ.items(), *self._namespace.variables().items()])

    def certain(self) -> CertainSecrets:
        """Return the secrets that must not reach a snapshot or a checkpoint."""
        self.read_files()
        self._look_around()
        return self.collection.certain()

    def known(self) -> list[str]:
        """Return all that a report hides, longest first: the guesses too, and the environment's values.

        Paths and short plain words are let through: hiding `/usr` or `xterm` would shred a stack.
        """
        self._look_around()
        found = {secret.value for secret in self.collection}
        found |= {quote(secret, safe="", errors="replace") for secret in found}  # as a URL holds it
        settings = process_settings.start_environment()  # which CUDA's own messages quote
        for name, value in os.environ.items():
            distinctive = len(value) >= 12 or (len(value) >= 8 and any(map(str.isdigit, value)))
            if distinctive and name not in settings and not value.startswith("/"):
                found.add(value)
        return sorted(found, key=len, reverse=True)

    def hide(self, text: str) -> str:
        return redact_text(text, self.known())
