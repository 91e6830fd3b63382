"""Collect the secrets that one process meets: in variables, in code, and in the files that a cell names."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from colabguard.model.secret import CertainSecrets, Secret
from colabguard.secrets import recognise
from colabguard.secrets.mask import Vault

_SHORTEST_ANSWER = 4
_MOST_GUESSES = 50  # under one name. A loop over a vocabulary binds `token` thousands of times.
_LOOPS = (ast.For, ast.AsyncFor, ast.While)

MOST_FILES = 50
# In quotes: the name of a file of settings, or of one that holds nothing but a secret.
_SETTINGS_FILE = re.compile(r"""["']([^"'\n]{0,200}\.(?:env|json|ya?ml|toml|ini|cfg))["']""")
_SECRET_FILE = re.compile(r"""(?i)["']([^"'\n]{0,200}(?:keys?|token|secrets?|password)(?:\.txt)?)["']""")
_PART_OF_A_PATH = re.compile(r"""["']([^"'{]*/[^"'{]*)["']|(\w+)""")
_LONGEST_PATH = 200
_LARGEST_FILE = 1 << 16


class Secrets:
    """The certain secrets, which `vault` masks in stored files, and the guesses, which only reports hide."""

    def __init__(self) -> None:
        self.vault = Vault()
        self.on_fresh: Callable[[list[Secret]], None] = lambda secrets: None
        self._guesses: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_MOST_GUESSES))
        self._asked_for: set[str] = set()  # variables that the user or the front end has filled
        self._in_loops: set[str] = set()

    def __iter__(self) -> Iterator[Secret]:
        yield from (Secret(value, True) for value in self.vault)
        yield from (Secret(value, False, name) for name, values in self._guesses.items() for value in values)

    def certain(self) -> CertainSecrets:
        return CertainSecrets(self.vault.salt, self.vault.oldest_first())

    def add(self, secrets: Iterable[Secret]) -> None:
        fresh = []
        for secret in secrets:
            # Those without a name are few for each cell or file, so none gives way to another.
            guesses = self._guesses[secret.name or secret.value]
            if secret.value in self.vault or (secret.value in guesses and not secret.is_certain):
                continue
            fresh.append(secret)
            if secret.is_certain:
                self.vault.add([secret.value])
            else:
                guesses.append(secret.value)
        if fresh:
            self.on_fresh(fresh)

    def add_answer(self, answer: str) -> None:
        """Add what the user typed into `getpass`, or what came from Colab's secrets."""
        answer = answer.strip()
        if len(answer) >= _SHORTEST_ANSWER:
            self.add([Secret(answer, True)])

    def note_code(self, python: str, tree: ast.Module) -> None:
        """Add the secrets that a cell spells out, and learn what its variables are for."""
        self.add(recognise.in_text(python))
        self._asked_for.update(recognise.asked_for_in(python))
        for loop in (node for node in ast.walk(tree) if isinstance(node, _LOOPS)):
            names = (node for node in ast.walk(loop) if isinstance(node, ast.Name))
            self._in_loops.update(name.id for name in names if isinstance(name.ctx, ast.Store))

    def look_at(self, variables: Iterable[tuple[str, object]]) -> None:
        with contextlib.suppress(RuntimeError, AttributeError):  # a thread changed a dict, or it is a proxy
            named = [("secret" if name in self._asked_for else name, value) for name, value in variables]
            self.add(recognise.in_variables(named, self._in_loops))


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
