"""Notebook process: the strings that must not reach a report."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from colabguard.diagnosis import secrets
from colabguard.diagnosis.redaction import redact_text
from colabguard.supervisor.slow_disks import unless_stalled
from colabguard.transfer import ambient
from colabguard.transfer.site import Site

_SECRET_FILE = re.compile(
    r"""["']((?:[^"'\n]{0,200}/)?(?:[\w.-]{0,40}[._-])?"""
    r"""(?:env|keys?|apikey|token|secrets?|password|credentials?|kaggle)(?:\.(?:txt|json|ya?ml|env|toml|ini))?)["']""",
    re.IGNORECASE,
)
_LARGEST_FILE = 1 << 16


class Secrets:
    """Collects the notebook's secrets from its cells, variables and environment, and from the child."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.given: set[str] = set()  # answers to getpass, Colab's secrets, and those that the child spotted
        self._files: set[str] = set()

    def note_code(self, python: str) -> None:
        self.given.update(secrets.in_text(python))
        self._files.update(_SECRET_FILE.findall(python))

    def read_files(self) -> None:
        """Files such as `key.txt` that a cell names. A function may have read one into a local variable."""
        for name in self._files:
            with contextlib.suppress(OSError):
                text = unless_stalled(lambda name=name: _small_file(name)).strip()  # type: ignore[misc]
                self.given.update(secrets.in_text(text))
                if len(text.split()) == 1:
                    self.given.update(secrets.named("secret", text))

    def known(self) -> list[str]:
        """What was given as one, what is named like one, and the environment's values, longest first.

        Paths and short plain words are let through: hiding `/usr` or `xterm` would shred a stack.
        """
        environment = dict(os.environ)
        found = {value for value in self.given if len(value) >= 4}
        with contextlib.suppress(RuntimeError, AttributeError):  # a thread changed a dict, or it is a proxy
            found.update(secrets.in_variables([*environment.items(), *self._site.variables().items()]))
        settings = ambient.start_environment()  # which CUDA's own messages quote
        for name, value in environment.items():
            distinctive = len(value) >= 12 or (len(value) >= 8 and any(map(str.isdigit, value)))
            if distinctive and name not in settings and not value.startswith("/"):
                found.add(value)
        return sorted(found, key=len, reverse=True)

    def hide(self, text: str) -> str:
        return redact_text(text, self.known())


def _small_file(name: str) -> str:
    path = Path(os.path.expanduser(name))
    return path.read_text(errors="replace") if path.is_file() and path.stat().st_size < _LARGEST_FILE else ""
