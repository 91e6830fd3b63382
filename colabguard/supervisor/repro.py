"""Notebook process: write a script that fails as the cell did, after seeing it fail."""

from __future__ import annotations

import itertools
import json
import os
import re
import select
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from colabguard.diagnosis.deaths import how_it_ended, signal_name
from colabguard.diagnosis.rules import RULES, match
from colabguard.model.errors import GuardError, describe
from colabguard.model.evidence import Progress
from colabguard.model.request import Replay
from colabguard.model.units import size_text
from colabguard.render.markdown import report_markdown
from colabguard.rundir.drive import mount_advice, unmounted_drive
from colabguard.supervisor import replay
from colabguard.supervisor.clock import AwakeClock
from colabguard.supervisor.failure import Failure
from colabguard.supervisor.guard import Guard
from colabguard.supervisor.kept import Kept, read_pipe
from colabguard.supervisor.watch import Listener

_FILES = ("repro.py", "inputs.pt", "report.md")
_SURVIVED = "It did not fail."
# The NUL says that torch is imported, and the time limit begins.
_LAUNCH = (
    "import runpy, sys, torch; print('\\0', flush=True); runpy.run_path(sys.argv.pop(), run_name='__main__')"
)
_START = 60.0  # allowed for Python and torch to start


@dataclass
class Trial:
    returncode: int | None  # None: it was still running at the limit
    output: str
    reads_files: bool = False  # it was run from the notebook's folder

    def __str__(self) -> str:
        if self.returncode is None:
            return "did not end"
        if _SURVIVED in self.output:
            return "did not fail"
        last = self.output.strip().rpartition("\n")[2][:200] if self.returncode == 1 else ""
        return how_it_ended(self.returncode) + (f" ({last})" if last else "")


def export(
    guard: Guard, failure: Failure, folder: Path | None, python: str | None, listener: Listener
) -> str:
    """Returns what to tell the user."""
    if python and not (other := shutil.which(os.path.expanduser(python))):
        raise GuardError(f"--python: {python!r} is not a program that can be run.")
    target = _target(folder)
    work = guard.scratch.folder("repro")
    try:
        candidates = _capture(guard, failure, work, listener) if failure.report.kind != "memory" else []
        chosen, verdicts = _choose(guard, failure, candidates, listener)
        if chosen and python:
            trial = _try(guard, failure, chosen, os.path.abspath(str(other)), listener)
            same = "fails in the same way" if _is_same(failure, trial) else "does not fail in the same way"
            verdicts.append(f"Under {python} it {same}: it {trial}.")
        return _write(guard, failure, chosen, verdicts, target)
    except OSError as error:
        raise GuardError(f"The files could not be written ({describe(error)}).") from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _target(folder: Path | None) -> Path:
    if folder and (mount := unmounted_drive(folder.absolute())):
        raise GuardError(mount_advice(mount))
    if folder is None:
        names = (Path("repro" + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))
    if folder.exists() and not folder.is_dir():
        raise GuardError(f"{folder} is a file. Name a folder.")
    if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
        raise GuardError(f"{folder / taken[0]} exists, and is not overwritten. Name another folder.")
    return folder


def _capture(guard: Guard, failure: Failure, work: Path, listener: Listener) -> list[Path]:
    nonfinite = failure.nonfinite
    backward = any(op.role == "node" for op in failure.report.running)
    if (nonfinite or backward) and not failure.report.replay:
        failure.report = guard.archive.file(failure.run, replay.why(guard, failure, listener))
    report = failure.report
    backward |= any(line.startswith("The gradient of") for line in report.replay)
    root = re.match(r"\w*", nonfinite.tensor)[0] if nonfinite else ""  # type: ignore[index]
    own = [frame for frame in report.stack if not frame.library]
    wanted = Replay(
        failure.step, "capture", folder=str(work),
        at=[report.origin] if report.origin and (backward or nonfinite) else own,
        backward=backward, nonfinite=nonfinite is not None, secrets=guard.secrets.known(),
        watched=f"[{root}]" if nonfinite and root == nonfinite.tensor else f"{root}.state_dict().values()",
    )  # fmt: skip
    replay.rerun(guard, failure, wanted, listener)
    # Smallest level first, and within it the call that came last.
    found = sorted((path.parent for path in work.glob("*/about.json")), reverse=True)
    return sorted(found, key=lambda path: path.name[0])


def _choose(
    guard: Guard, failure: Failure, candidates: list[Path], listener: Listener
) -> tuple[Path | None, list[str]]:
    trial = None
    if failure.evidence.stall:  # each trial costs a time limit, and one call seldom freezes alone
        candidates = [next(group) for _, group in itertools.groupby(candidates, lambda path: path.name[0])]
    for candidate in candidates:
        script = candidate / "repro.py"
        text = guard.secrets.hide(script.read_text(encoding="utf-8"))
        if failure.report.kind == "cuda":
            text = 'import os\n\nos.environ["CUDA_LAUNCH_BLOCKING"] = "1"\n\n' + text
        script.write_text(f"{text}print({_SURVIVED!r})\n", encoding="utf-8")
        trial = _try(guard, failure, candidate, sys.executable, listener)
        if _is_same(failure, trial):
            needs = " It reads your files, so run it from the notebook's folder." if trial.reads_files else ""
            return candidate, [f"It reproduces: in a fresh process it {trial}.{needs}"]
    if trial is None:
        return None, ["No script could be made. That takes torch, and variables that pickle to under 500 MB."]
    return candidates[-1], [f"It does NOT reproduce the failure: in a fresh process it {trial}."]


def _try(guard: Guard, failure: Failure, folder: Path, python: str, listener: Listener) -> Trial:
    """Run the script in `folder` from there, as a maintainer would; failing that, as its author would."""
    command = [python, "-B", "-c", _LAUNCH, str(folder / "repro.py")]
    trial = _run(guard, failure, command, folder, listener)
    if "FileNotFoundError" in trial.output and not _is_same(failure, trial):
        trial = _run(guard, failure, command, Path(), listener)
        trial.reads_files = True
    return trial


def _run(guard: Guard, failure: Failure, command: list[str], cwd: Path, listener: Listener) -> Trial:
    stall, evidence = failure.evidence.stall, failure.evidence
    patience = (
        min(stall.seconds, 60) + 3 + evidence.seconds - stall.seconds if stall else 60 + 3 * evidence.seconds
    )
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), os.getcwd()]))
    process = Kept(command, environment, guard.scratch.path, cwd=cwd)
    clock, output = AwakeClock(), b""
    deadline = _START + patience
    try:
        while True:
            ended = process.returncode is not None or clock.now() > deadline
            poller = select.poll()
            for fd in process.fds:
                poller.register(fd, select.POLLIN)
            poller.poll(0 if ended else 250)
            fresh = read_pipe(process.stdout) + read_pipe(process.stderr)
            deadline = min(deadline, clock.now() + patience) if b"\0" in fresh else deadline
            output = (output + fresh)[-20_000:]
            if ended:
                return Trial(process.returncode, output.decode(errors="replace").replace("\0", ""))
            listener.progress(Progress(clock.now(), "run", notice="Trying the script in a fresh process."))
    finally:
        process.close()


def _is_same(failure: Failure, trial: Trial) -> bool:
    report, raised, code = failure.report, failure.evidence.raised, trial.returncode
    if _SURVIVED in trial.output:
        return False
    if failure.evidence.stall:
        return code is None
    if failure.nonfinite:
        return "AssertionError: not finite" in trial.output
    if report.kind == "cuda":
        found = match(trial.output, RULES)
        return found is not None and (
            found[0].cause == report.cause or any(found[1][-60:] in line for line in report.errors)
        )
    if raised:
        wanted = re.sub(r"\d+", "", str(raised).partition("\n")[0])[:80].rstrip()
        return code == 1 and wanted in re.sub(r"\d+", "", trial.output)
    if code is not None and code < 0:
        return signal_name(-code) == report.signal
    return code is not None and code == report.exit_code and "Traceback" not in trial.output


def _write(guard: Guard, failure: Failure, chosen: Path | None, verdicts: list[str], target: Path) -> str:
    target.mkdir(parents=True, exist_ok=True)
    script, lines = "", list(verdicts)
    if chosen:
        about = json.loads((chosen / "about.json").read_text())
        script = (chosen / "repro.py").read_text(encoding="utf-8")
        for name in _FILES[:2]:
            with (chosen / name).open("rb") as source, (target / name).open("xb") as copy:
                shutil.copyfileobj(source, copy)
        size = size_text((chosen / "inputs.pt").stat().st_size)
        lines = [
            f"repro.py holds {about['what']}, in {len(script.splitlines())} lines.",
            *verdicts,
            f"inputs.pt ({size}) holds your real data, so look before you share it: "
            f"{'; '.join(about['holds']) or 'nothing'}.",
        ]
    raised = failure.evidence.raised
    error = guard.secrets.hide(str(raised)) if raised else ""
    with (target / "report.md").open("x", encoding="utf-8", errors="replace") as file:
        file.write(report_markdown(failure.report, error, script, "\n".join(verdicts[:1])))
    written = ", ".join(_FILES if chosen else _FILES[2:])
    return "\n".join([f"Wrote {written} to {target}{os.sep}", *lines])
