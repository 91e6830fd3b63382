"""Name the programs that the user's cells have left running in a child."""

from __future__ import annotations

import contextlib
import os
import re

import psutil

from colabguard.supervisor.process.keeper import serves_a_mount

# Libraries start these for themselves, and start them again wherever they are needed.
_HELPERS = re.compile(r"multiprocessing|compile_worker|torch_shm_manager|loky|wandb")


def left_running(family: list[psutil.Process], child: int | None) -> list[str]:
    """Return each program that would end with the child, and is neither a fork of it nor a helper."""
    commands, sessions = {}, {}
    for process in family:
        with contextlib.suppress(psutil.Error, OSError):
            sessions[process.pid] = os.getsid(process.pid)
            commands[process.pid] = " ".join(process.cmdline())
    spared = {sessions[pid] for pid in commands if serves_a_mount(pid)} - {sessions.get(child or 0)}
    lines = [line for pid, line in commands.items() if line.strip() and sessions[pid] not in spared]
    programs = [line for line in lines if line != commands.get(child or 0) and not _HELPERS.search(line)]
    # Only the name is told, as the arguments may hold a secret.
    names = dict.fromkeys(os.path.basename(line.split()[0]) for line in programs)
    return [f"the running program `{name}`" for name in names]
