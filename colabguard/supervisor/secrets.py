"""Notebook process: the strings that must not reach a report."""

from __future__ import annotations

import os

from colabguard.diagnosis.redaction import SECRET_NAME
from colabguard.transfer import ambient
from colabguard.transfer.site import Site


def known_secrets(site: Site, typed: set[str]) -> list[str]:
    """What the user typed or fetched as one, what is named like one, and the environment's values.

    Paths and short plain words are let through: hiding `/usr` or `xterm` would shred a stack.
    """
    named = {**os.environ, **{name: value for name, value in site.variables().items() if type(value) is str}}
    found = {value for name, value in named.items() if SECRET_NAME.search(name) and len(value) >= 6}
    found |= {value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) >= 6}
    settings = ambient.start_environment()  # which CUDA's own messages quote
    for name, value in os.environ.items():
        distinctive = len(value) >= 12 or (len(value) >= 8 and any(map(str.isdigit, value)))
        if distinctive and name not in settings and not value.startswith("/"):
            found.add(value)
    return sorted(found | {value for value in typed if len(value) >= 4}, key=len, reverse=True)
