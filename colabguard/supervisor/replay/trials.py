"""Notebook process: try a script of `%guard repro` in a fresh process."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import wrapt

from colabguard.diagnosis.replays import reproduces
from colabguard.files import interposer
from colabguard.model.codec import decode
from colabguard.model.evidence import Attempt, Progress, ScriptEnding, ScriptTrial
from colabguard.plugins.discovery import preloaded_packages
from colabguard.rundir.journal import undo_left_over
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.monitor import time_limits
from colabguard.supervisor.monitor.time_limits import AwakeClock
from colabguard.supervisor.process.scratch import Scratch
from colabguard.supervisor.process.supervised import SupervisedProcess, read_pipe

_LAUNCHER = Path(__file__).with_name("launcher.py")


def try_script(
    script: Path, python: str, first: Attempt, scratch: Scratch, listener: Listener
) -> ScriptTrial:
    """Run a script from its own folder, as a maintainer would; failing that, as its author would."""
    patience = time_limits.for_script(first.evidence)
    trial = _run(script, python, script.parent, patience, scratch, listener)
    misses_a_file = any(error.name == FileNotFoundError.__name__ for error in trial.errors)
    if misses_a_file and not reproduces(first, trial):
        return dataclasses.replace(
            _run(script, python, Path(), patience, scratch, listener), reads_files=True
        )
    return trial


def _run(
    script: Path, python: str, cwd: Path, patience: float, scratch: Scratch, listener: Listener
) -> ScriptTrial:
    outcome = script.with_name("outcome.json")
    outcome.unlink(missing_ok=True)
    # As text, or the launcher's own folder would be on the script's path.
    command = [python, "-B", "-c", _LAUNCHER.read_text(), str(script), str(outcome), *preloaded_packages()]
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), os.getcwd()]))

    clock = AwakeClock(time.monotonic)
    output = b""
    deadline = time_limits.LONGEST_SCRIPT_START + patience
    with (
        _changes_hidden(scratch) as protection,
        contextlib.closing(
            SupervisedProcess(command, environment | protection, scratch.path, cwd=cwd)
        ) as process,
    ):
        poller = select.poll()
        for fd in process.fds:
            poller.register(fd, select.POLLIN)
        while True:
            is_over = process.returncode is not None or clock.now() > deadline
            poller.poll(0 if is_over else 250)
            output = (output + read_pipe(process.stdout) + read_pipe(process.stderr))[-20_000:]
            if is_over:
                return ScriptTrial(process.returncode, _read_ending(outcome), output.decode(errors="replace"))
            if outcome.exists():  # its imports are done
                deadline = min(deadline, clock.now() + patience)
            listener.progress(Progress(clock.now(), "run", notice="Trying the script in a fresh process."))


@contextlib.contextmanager
def _changes_hidden(scratch: Scratch) -> Iterator[dict[str, str]]:
    """Yield the environment that keeps the script's changes to files from lasting."""
    folder = scratch.folder("trial")
    library = interposer.build(scratch.path)
    try:
        if library:
            yield interposer.overlaying(library, folder)
        else:
            homes = (str(Path(__file__).parents[3]), str(Path(wrapt.__file__).parents[1]))
            yield {"COLABGUARD_TRIAL": str(folder), "COLABGUARD_HOME": os.pathsep.join(homes)}
    finally:
        undo_left_over(str(folder))
        shutil.rmtree(folder, ignore_errors=True)


def _read_ending(outcome: Path) -> ScriptEnding | None:
    try:
        return decode(ScriptEnding, json.loads(outcome.read_bytes()))
    except (OSError, ValueError):
        return None
