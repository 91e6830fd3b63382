"""All the secrets that one process has met. Reports, snapshots and checkpoints use this one collection."""

from __future__ import annotations

import ast
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from colabguard.model.secret import CertainSecrets, Secret
from colabguard.secrets import recognise
from colabguard.secrets.vault import Vault

_SHORTEST_ANSWER = 4
_MOST_GUESSES = 50  # under one name. A loop over a vocabulary binds `token` thousands of times.
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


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
        if len(answer := answer.strip()) >= _SHORTEST_ANSWER:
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
