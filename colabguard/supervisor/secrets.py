"""Notebook process: the strings that must not reach a report."""

from __future__ import annotations

import os

from colabguard.diagnosis.redaction import SECRET_NAME, redact_text
from colabguard.transfer import ambient
from colabguard.transfer.site import Site


class Secrets:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.given: set[str] = set()  # answers to getpass, and Colab's secrets

    def known(self) -> list[str]:
        """What was given as one, what is named like one, and the environment's values, longest first.

        Paths and short plain words are let through: hiding `/usr` or `xterm` would shred a stack.
        """
        environment = dict(os.environ)
        found = {value for value in self.given if len(value) >= 4}
        for name, value in (*environment.items(), *self._site.variables().items()):
            if type(value) is str and len(value) >= 6 and SECRET_NAME.search(name):
                found.add(value)
        settings = ambient.start_environment()  # which CUDA's own messages quote
        for name, value in environment.items():
            distinctive = len(value) >= 12 or (len(value) >= 8 and any(map(str.isdigit, value)))
            if distinctive and name not in settings and not value.startswith("/"):
                found.add(value)
        return sorted(found, key=len, reverse=True)

    def hide(self, text: str) -> str:
        return redact_text(text, self.known())
