"""Name the programs that the user's cells have left running in a child."""

from __future__ import annotations

import contextlib
import os
import re

import psutil

# Libraries start these for themselves, and start them again wherever they are needed.
_HELPERS = re.compile(r"multiprocessing|compile_worker|torch_shm_manager|loky|wandb")


def left_running(family: list[psutil.Process], child: int | None) -> list[str]:
    """Return each program of the child's family that is neither a fork of it nor a library's helper."""
    commands = {}
    for process in family:
        with contextlib.suppress(psutil.Error):
            commands[process.pid] = " ".join(process.cmdline())
    own = commands.get(child or 0)
    programs = [line for line in commands.values() if line and line != own and not _HELPERS.search(line)]
    # Only the name is told, as the arguments may hold a secret.
    names = dict.fromkeys(os.path.basename(line.split()[0]) for line in programs)
    return [f"the running program `{name}`" for name in names]
