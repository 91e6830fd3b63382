"""Child process: tell the notebook of the secrets that a cell loads, before a crash can print them."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

from colabguard.child import frames
from colabguard.child.program.instrument import BOUND
from colabguard.diagnosis import secrets
from colabguard.model.events import SecretsSeen
from colabguard.rundir.channel import Sender


class SecretSpotter:
    """Looks at the cell's variables as they are bound, and at each change of the environment."""

    def __init__(self, sender: Sender, scope: dict[str, Any]) -> None:
        # The instrumented cell calls this with the names that it has just bound.
        vars(builtins)[BOUND] = lambda *names: self.look_at((name, scope.get(name)) for name in names)
        self._sender, self._told = sender, set[str]()
        self.seen: set[str] = set()  # in all cells
        real = os.putenv

        @functools.wraps(real)
        def putenv(name: Any, value: Any) -> None:
            real(name, value)
            self.look_at([(os.fsdecode(name), os.fsdecode(value))])

        putenv.__module__ = "os"
        os.putenv = putenv  # which `os.environ` calls

    def start_cell(self) -> None:
        self._told.clear()  # nobody may have listened to the last one

    def look_at(self, variables: Iterable[tuple[str, object]]) -> None:
        with contextlib.suppress(RuntimeError, AttributeError):  # a thread changed a dict, or it is a proxy
            if fresh := set(secrets.in_variables(variables)) - self._told:
                self._told |= fresh
                self.seen |= fresh
                self._sender.event(SecretsSeen(sorted(fresh)))

    def look_at_traceback(self, error: BaseException) -> None:
        for entry in list(frames.walk(error.__traceback__))[-100:]:
            if frames.is_users(entry.tb_frame):
                self.look_at(frames.variables_of(entry.tb_frame).items())
