"""Notebook process: collect the secrets of the notebook's cells, variables, environment and files."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from urllib.parse import quote

from colabguard.diagnosis.redaction import redact_text
from colabguard.model.secret import CertainSecrets, Secret
from colabguard.secrets import recognise
from colabguard.supervisor.slow_disks import unless_stalled
from colabguard.transfer import process_settings
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.source.names import changed_by, parse

# In quotes: the name of a file of settings, or of one that holds nothing but a secret.
_SETTINGS_FILE = re.compile(r"""["']([^"'\n]{0,200}\.(?:env|json|ya?ml|toml|ini|cfg))["']""")
_SECRET_FILE = re.compile(r"""(?i)["']([^"'\n]{0,200}(?:keys?|token|secrets?|password)(?:\.txt)?)["']""")
_MOST_FILES = 50
_LARGEST_FILE = 1 << 16


class NotebookSecrets:
    """Keeps the namespace's collection of secrets up to date, and hides them in text."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace, self.collection = namespace, namespace.secrets
        self._files: dict[str, bool] = {}  # by name: may all of its text be a secret?

    def note_code(self, python: str) -> None:
        self.collection.note_code(python, parse(python))
        self._files |= dict.fromkeys(_SETTINGS_FILE.findall(python), False)
        self._files |= dict.fromkeys(_SECRET_FILE.findall(python), True)

    def note_earlier_answers(self, history: list[str]) -> None:
        """Add what the cells from before colabguard was loaded have asked the user or the front end for."""
        names: set[str] = set()
        for python in history:
            names -= changed_by(parse(python))
            names.update(recognise.asked_for_in(python))
        for name in sorted(names):
            if type(answer := self._namespace.globals.get(name, os.environ.get(name))) is str:
                self.collection.add_answer(answer)

    def read_files(self) -> None:
        """Read the files that a cell names, such as `key.txt`. Any variable may hold what is in them."""
        files = list(self._files.items())[-_MOST_FILES:]
        with contextlib.suppress(TimeoutError):
            if files:
                for text, is_secret in unless_stalled(
                    lambda: [(_read(name), whole) for name, whole in files]
                ):
                    self.collection.add(_in_file(text, is_secret))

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


@functools.lru_cache(maxsize=_MOST_FILES)
def _in_file(text: str, is_a_secrets_file: bool) -> list[Secret]:
    words = text.split() if is_a_secrets_file else []
    whole = recognise.named("secret", words[0]) if len(words) == 1 else ()
    return [*recognise.in_text(text), *whole]


def _read(name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        path = Path(os.path.expanduser(name))
        if path.is_file() and path.stat().st_size < _LARGEST_FILE:
            return path.read_text(errors="replace")
    return ""
