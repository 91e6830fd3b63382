"""Find the secrets in the files that a cell names, such as `key.txt`. Any variable may hold them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from colabguard.model.secret import Secret
from colabguard.secrets import recognise

MOST_FILES = 50
# In quotes: the name of a file of settings, or of one that holds nothing but a secret.
_SETTINGS_FILE = re.compile(r"""["']([^"'\n]{0,200}\.(?:env|json|ya?ml|toml|ini|cfg))["']""")
_SECRET_FILE = re.compile(r"""(?i)["']([^"'\n]{0,200}(?:keys?|token|secrets?|password)(?:\.txt)?)["']""")
_PART_OF_A_PATH = re.compile(r"""["']([^"'{]*/[^"'{]*)["']|(\w+)""")
_LONGEST_PATH = 200
_LARGEST_FILE = 1 << 16


class Mention(NamedTuple):
    """The name of a file in a cell's code."""

    name: str
    before: tuple[str, ...]  # the paths and the words that lead up to it on its line
    is_all_secret: bool

    def paths(self, variables: Mapping[str, object]) -> list[str]:
        """Return where the file may be, as its line may join it to a folder that a variable holds."""
        values = [part if "/" in part else variables.get(part) for part in self.before]
        folders = [str(value) for value in values if issubclass(type(value), str | PurePath)]
        tail = self.name.rpartition("}")[2].lstrip("/")
        return [self.name, *(os.path.join(each, tail) for each in folders if len(each) < _LONGEST_PATH)]


def mentions_in(python: str) -> list[Mention]:
    mentions = []
    for pattern in (_SETTINGS_FILE, _SECRET_FILE):
        for found in pattern.finditer(python):
            line = python[max(0, found.start() - _LONGEST_PATH) : found.end()].rpartition("\n")[2]
            before = tuple(path or word for path, word in _PART_OF_A_PATH.findall(line))
            mentions.append(Mention(found[1], before, pattern is _SECRET_FILE))
    return mentions[-MOST_FILES:]


def in_files(mentions: Iterable[Mention], variables: Mapping[str, object]) -> list[Secret]:
    return [
        secret
        for mention in mentions
        for path in mention.paths(variables)
        for secret in _in_file(_read(path), mention.is_all_secret)
    ]


@functools.lru_cache(maxsize=MOST_FILES)
def _in_file(text: str, is_all_secret: bool) -> list[Secret]:
    words = text.split() if is_all_secret else []
    whole = recognise.named("secret", words[0]) if len(words) == 1 else ()
    return [*recognise.in_text(text), *whole]


def _read(name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        path = Path(os.path.expanduser(name))
        if path.is_file() and path.stat().st_size < _LARGEST_FILE:
            return path.read_text(errors="replace")
    return ""
