"""Notebook process: this notebook's runs in the folder of runs. Reports are stored without secrets."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from colabguard.diagnosis.verdict import abandoned, diagnose, with_note, with_text
from colabguard.log import log
from colabguard.model.errors import GuardError, describe
from colabguard.model.evidence import Attempt
from colabguard.model.options import Options
from colabguard.model.process import this_process
from colabguard.model.report import Report
from colabguard.render.text import report_text
from colabguard.rundir.disk import mount_advice, unmounted_drive
from colabguard.rundir.runs import Run, RunInfo, Runs, this_notebook
from colabguard.secrets.mask import redact
from colabguard.supervisor.evidence.collect import collect_lost
from colabguard.supervisor.history.identity import NotebookIdentity
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.waiting import in_background, unless_stalled

_PRUNE_EVERY = 25  # runs without a snapshot; pruning reads every run, which is slow on Drive


class Archive:
    """Stores this notebook's runs, and finds them again."""

    def __init__(
        self, runs: Runs, fallback: Path, secrets: NotebookSecrets, identity: NotebookIdentity
    ) -> None:
        self.runs, self._fallback = runs, Runs(fallback)
        self._secrets, self._identity = secrets, identity
        self._made: list[Path] = []  # by this kernel, in whichever folder was set and writable at the time
        self._ended = 0
        self._current: RunInfo | None = None
        self.results: dict[str, RunInfo] = {}  # for each variable, the last run of this kernel to change it

    def storable(self, source: str) -> str:
        """The text of a cell that is about to run, without its secrets."""
        self._secrets.note_code(source)
        return self._secrets.hide(source)

    def begin(self, cell: int, source: str, uses: set[str], resumed: Run | None) -> tuple[Run, list[str]]:
        """A new run, and a warning if it is not where it should be. That must not stop the cell."""
        info, warnings = self._identity.new_run(cell, source, uses, resumed), []
        try:
            run = unless_stalled(lambda: self._create(info), if_late=Run.remove)
        except (OSError, GuardError) as error:
            problem = f"{self.runs.folder} cannot be written ({describe(error)})."
            warnings.append(
                f"{error if isinstance(error, GuardError) else problem} "
                "This run and its snapshots will be lost when the kernel ends."
            )
            try:
                run = self._fallback.create(info)
            except OSError as error:
                raise GuardError(
                    f"The disk cannot be written ({describe(error)}). The cell did not run."
                ) from None
        self._current = info
        self._made = [*self._made[-_PRUNE_EVERY:], run.folder]
        return run, warnings

    def note_results(self, variables: set[str]) -> None:
        """The run that began last has changed these."""
        assert self._current is not None
        self.results.update(dict.fromkeys(variables, self._current))

    def forget_results(self, variables: set[str]) -> None:
        for name in variables:
            self.results.pop(name, None)

    def _create(self, info: RunInfo) -> Run:
        self.check_mounted()
        return self.runs.create(info)

    def check_mounted(self) -> None:
        if mount := unmounted_drive(self.runs.folder):
            raise GuardError(mount_advice(mount))

    def file(self, run: Run, report: Report) -> Report:
        """Store a report. Returns it as it is shown."""
        if report.kind != "ok":
            self._secrets.read_files()
        report = redact(report, self._secrets.known())
        try:
            unless_stalled(lambda: run.save(report))
        except OSError as error:
            report = with_note(report, f"This report could not be stored ({describe(error)}).")
        this_process.last_report = shown = _as_shown(report)
        return shown

    def redacted(self, attempt: Attempt) -> Attempt:
        return Attempt(attempt.evidence, redact(attempt.report, self._secrets.known()))

    def pass_over(self, run: Run | None, report: Report) -> Report:
        """In place of `file`, for a healthy cell that has not trained. Its run, if it got one, is removed."""
        if run:
            self._made = [folder for folder in self._made if folder != run.folder]
            in_background(run.remove)
        return _as_shown(redact(report, self._secrets.known()) if report.notes or report.errors else report)

    def end(self, run: Run, options: Options) -> None:
        runs = self._fallback if run.folder.parent == self._fallback.folder else self.runs
        is_due = self._ended % _PRUNE_EVERY == 0
        self._ended += 1

        def prune() -> None:
            if is_due or run.snapshot_folder.exists():
                runs.prune(options.disk_limit, run, keeps_one=not options.disk_limit_is_set)

        with contextlib.suppress(OSError):
            unless_stalled(prune)

    def abandon(self, run: Run, error: BaseException) -> None:
        """A failure of ours is no verdict on the cell, and is stored only for the sake of its snapshots."""
        try:
            snapshots = unless_stalled(run.snapshots)
            if not snapshots:
                unless_stalled(run.remove)
                return
        except OSError:
            return
        info = snapshots[0].info
        self.file(run, abandoned(run.name, error, info.step, resumable=info.resumable))
        if isinstance(error, GuardError):
            error.args = (f"{error} `%guard restore` has the snapshot of step {info.step.count}.",)

    def all(self) -> list[Run]:
        """Newest first: those in the folder, and those that this kernel had to put elsewhere."""
        elsewhere = [Run(path) for path in self._made if path.parent != self.runs.folder and path.is_dir()]
        if not elsewhere:
            self.check_mounted()
        return self.runs.all(elsewhere)

    def own_runs(self) -> tuple[list[Run], list[Run]]:
        """This notebook's runs, and those that may be its runs. Newest first."""
        return self._identity.sort(self.available())

    def available(self) -> list[Run]:
        """The readable runs of this kernel and of those that have ended, newest first."""
        return [run for run in self.all() if run.is_available()]

    def named(self, text: str) -> Run:
        part = text.lower()
        if part.isdecimal() and len(part) < 4:
            raise GuardError(f"RUN is a run's name, not a cell's number ({text}). `%guard runs` lists them.")
        found = [run for run in self.all() if run.name.startswith(part) or run.name.endswith(part)]
        if len(found) != 1:
            problem = "names several runs" if found else f"is not a run in {self.runs.folder}"
            raise GuardError(f"{text!r} {problem}. `%guard runs` lists them.")
        return found[0]

    def source_of(self, run: Run) -> str:
        """A secret may have become known since it was stored."""
        return self._secrets.hide(run.info.source)

    def describe(self, run: Run) -> str:
        """Enough to recognise a run by: its time, its notebook, its cell and the cell's first line."""
        lines = (line.strip() for line in self.source_of(run).splitlines())
        first = next((line for line in lines if line and not line.startswith("#")), "")
        return f"{when(run.info.started)}, {notebook_of(run)}, cell [{run.info.cell}]: {first[:80]}"

    def assigned_since(self, run: Run) -> set[str]:
        return self._identity.assigned_since(run.info)

    def introduce(self, run: Run) -> str | None:
        """Says which run is being used, unless it is the one that has just failed."""
        finished = run.outcome is not None and run.outcome.kind == "ok"
        if self._made[-1:] == [run.folder] and not finished:
            return None
        origin = "" if run.info.owner == this_notebook() else " of an earlier kernel"
        origin += ", which finished" if finished else ""
        return f"Using run {run.name}{origin}, from {self.describe(run)}"


def when(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def notebook_of(run: Run) -> str:
    info = run.info
    if info.name:
        return os.path.basename(info.name)
    return f"a notebook in {info.folder}" if info.folder else f"notebook {info.notebook}"


def _as_shown(report: Report) -> Report:
    return with_text(report, report_text(report))


def read_report(run: Run) -> Report:
    if run.has_ended:
        return _as_shown(run.report())
    if run.belongs_to_another():
        raise GuardError(f"Run {run.name} is still running in another notebook.")
    return _as_shown(diagnose(collect_lost(run)))


class PendingRun:
    """Under `%guard all` most cells are over in a moment, and must not wait for a folder on Drive."""

    def __init__(
        self, begin: Callable[[], tuple[Run, list[str]]], listener: Listener, told: set[str]
    ) -> None:
        """`told` has the warnings not to repeat, and gains the new ones."""
        self._begin, self._listener, self._told = begin, listener, told
        self.opened: Run | None = None
        self.warnings: list[str] = []

    def open(self) -> Run:
        if self.opened is None:
            self.opened, warnings = self._begin()
            self.warnings = [warning for warning in warnings if warning not in self._told]
            self._told.update(warnings)
            log.info("run %s has begun", self.opened.name)
            for warning in self.warnings:
                self._listener.warning(warning)
        return self.opened
