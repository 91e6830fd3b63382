"""Child process: collect the secrets that a cell loads, and tell the notebook before a crash prints them."""

from __future__ import annotations

import builtins
import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from colabguard.child.program.instrument import BOUND
from colabguard.code import frames
from colabguard.code.cells import analyse
from colabguard.compat.frames import variables_of
from colabguard.compat.jupyter import watch_secret_answers
from colabguard.model.commands import RunCell
from colabguard.model.events import Event, SecretsSeen
from colabguard.secrets.collect import in_files, mentions_in
from colabguard.transfer.namespace import Namespace

_MOST_LOOKS = 8  # at one variable in one cell. A name that a loop binds more often goes through data.


class SecretSpotter:
    """A collector of the secrets in a cell's variables, the user's answers and the environment.

    It looks at the variables as they are bound.
    """

    def __init__(self, kernel: Any, namespace: Namespace, send: Callable[[Event], None]) -> None:
        self._scope = namespace.globals
        self._secrets = namespace.secrets
        self._secrets.on_fresh = lambda fresh: send(SecretsSeen(fresh))
        self._looks = Counter[str]()
        vars(builtins)[BOUND] = self._look_at_bound  # which the instrumented cell calls
        watch_secret_answers(kernel, self._secrets.add_answer)
        real = os.putenv

        @functools.wraps(real)
        def putenv(name: Any, value: Any) -> None:
            real(name, value)
            self._secrets.look_at([(os.fsdecode(name), os.fsdecode(value))])

        putenv.__module__ = "os"
        os.putenv = putenv  # which `os.environ` calls

    def start_cell(self, command: RunCell) -> None:
        self._looks.clear()
        self._secrets.vault.follow(command.secrets)
        self._secrets.note_code(command.cell.program, analyse(command.cell.program).tree)

    def _look_at_bound(self, *names: str) -> None:
        self._looks.update(names)
        self._secrets.look_at(
            (name, self._scope.get(name)) for name in names if self._looks[name] <= _MOST_LOOKS
        )

    def look_at_variables(self, command: RunCell) -> None:
        """Look at the variables that the cell names, and at its files, before they are stored."""
        uses = analyse(command.cell.program).needs.uses
        self._secrets.look_at((name, self._scope.get(name)) for name in sorted(uses.read | uses.written))
        self._secrets.add(in_files(mentions_in(command.cell.program), self._scope))

    def look_at_traceback(self, error: BaseException) -> None:
        for entry in list(frames.walk(error.__traceback__))[-100:]:
            if frames.is_users(entry.tb_frame):
                self._secrets.look_at(variables_of(entry.tb_frame).items())
