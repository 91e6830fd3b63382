"""Child process: stand-ins for our line magics, for where a cell calls one in a block or with a variable."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import traitlets
from traitlets.config import Configurable

from colabguard.model.events import Event, MagicCalled


def register_stand_ins(shell: Any, send: Callable[[Event], None]) -> None:
    def guard(line: str) -> None:
        """Look after guarded cells. `%guard --help` lists the commands."""
        send(MagicCalled("guard", line))

    class ColabGuard(Configurable):
        """The options of colabguard. `%config ColabGuard` lists them."""

        directory = traitlets.Unicode().tag(config=True)  # `%config` passes over a class without one

        def update_config(self, config: Any) -> None:
            for name, value in config.get(type(self).__name__, {}).items():
                value = os.fspath(value) if isinstance(value, os.PathLike) else value
                send(MagicCalled("config", f"ColabGuard.{name} = {value!r}"))

    shell.register_magic_function(guard)
    shell.configurables.append(ColabGuard())
