"""Notebook process: the strings that must not reach a report."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote

from colabguard.diagnosis import secrets
from colabguard.diagnosis.redaction import redact_text
from colabguard.supervisor.slow_disks import unless_stalled
from colabguard.transfer import process_settings
from colabguard.transfer.namespace import Namespace

# In quotes: the name of a file of settings, or of one that holds nothing but a secret.
_SETTINGS_FILE = re.compile(r"""["']([^"'\n]{0,200}\.(?:env|json|ya?ml|toml|ini|cfg))["']""")
_SECRET_FILE = re.compile(r"""(?i)["']([^"'\n]{0,200}(?:keys?|token|secrets?|password)(?:\.txt)?)["']""")
_MOST_FILES = 50
_LARGEST_FILE = 1 << 16


class Secrets:
    """Collects the notebook's secrets from its cells, variables and environment, and from the child."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.given: set[str] = set()  # answers to getpass, Colab's secrets, and those that the child spotted
        self._files: dict[str, bool] = {}  # by name: may all of its text be a secret?
        self._variables: set[str] = set()  # that a plain cell asked the user or the front end for

    def note_code(self, python: str) -> None:
        self.given.update(secrets.in_text(python))
        self._variables.update(secrets.asked_for_in(python))
        self._files |= dict.fromkeys(_SETTINGS_FILE.findall(python), False)
        self._files |= dict.fromkeys(_SECRET_FILE.findall(python), True)

    def read_files(self) -> None:
        """Files such as `key.txt` that a cell names. A function may have read one into a local variable."""
        files = list(self._files.items())[-_MOST_FILES:]
        with contextlib.suppress(TimeoutError):
            for text, is_secret in unless_stalled(
                lambda: [(_small_file(name), whole) for name, whole in files]
            ):
                self.given.update(secrets.in_text(text))
                if is_secret and len(text.split()) == 1:
                    self.given.update(secrets.named("secret", text))

    def recognised(self) -> set[str]:
        """What was given as one, and what is named like one."""
        environment = dict(os.environ)
        found = {value for value in self.given if len(value) >= 4}
        with contextlib.suppress(RuntimeError, AttributeError):  # a thread changed a dict, or it is a proxy
            found.update(secrets.in_variables([*environment.items(), *self._namespace.variables().items()]))
        asked = [("secret", self._namespace.globals.get(name)) for name in self._variables]
        found.update(secrets.in_variables(asked))
        return found

    def known(self) -> list[str]:
        """For a report: those, and the environment's values, longest first.

        Paths and short plain words are let through: hiding `/usr` or `xterm` would shred a stack.
        """
        found, environment = self.recognised(), dict(os.environ)
        found |= {quote(secret, safe="", errors="replace") for secret in found}  # as a URL holds it
        settings = process_settings.start_environment()  # which CUDA's own messages quote
        for name, value in environment.items():
            distinctive = len(value) >= 12 or (len(value) >= 8 and any(map(str.isdigit, value)))
            if distinctive and name not in settings and not value.startswith("/"):
                found.add(value)
        return sorted(found, key=len, reverse=True)

    def hide(self, text: str) -> str:
        return redact_text(text, self.known())


def _small_file(name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        path = Path(os.path.expanduser(name))
        if path.is_file() and path.stat().st_size < _LARGEST_FILE:
            return path.read_text(errors="replace")
    return ""
