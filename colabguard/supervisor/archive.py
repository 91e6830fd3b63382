"""Notebook process: this notebook's runs in the folder of runs. Reports are stored without secrets."""

from __future__ import annotations

import os
import time
import zlib
from pathlib import Path

from colabguard.diagnosis.redaction import redact
from colabguard.diagnosis.verdict import diagnose
from colabguard.model.errors import GuardError, describe
from colabguard.model.process import this_process
from colabguard.model.report import Report
from colabguard.render.text import with_text
from colabguard.rundir.runs import Run, RunInfo, Runs, this_notebook
from colabguard.supervisor.collect import collect_lost
from colabguard.supervisor.secrets import Secrets

_PRUNE_EVERY = 25  # runs without a snapshot; pruning reads every run, which is slow on Drive


class Archive:
    def __init__(self, runs: Runs, fallback: Path, secrets: Secrets) -> None:
        self.runs, self._fallback, self._secrets = runs, Runs(fallback), secrets
        name = os.environ.get("JPY_SESSION_NAME") or os.getcwd()
        self._notebook = f"{zlib.crc32(os.fsencode(name)):08x}"
        self._last: Run | None = None
        self._ended = 0

    def begin(self, cell: int, source: str, resumed: Run | None) -> tuple[Run, list[str]]:
        """A new run, and notes for its report. A full or missing Drive must not stop the cell."""
        earlier = resumed.name if resumed else None
        info = RunInfo(this_notebook(), time.time(), self._notebook, cell, source, earlier)
        try:
            return self.runs.create(info), []
        except OSError as error:
            problem = f"{self.runs.folder} cannot be written ({describe(error)})"
        try:
            return self._fallback.create(info), [f"{problem}, so this run ends with the notebook."]
        except OSError as error:
            raise GuardError(
                f"The disk cannot be written ({describe(error)}). The cell did not run."
            ) from None

    def file(self, run: Run, report: Report) -> Report:
        """Store a report. Returns it as it is shown."""
        report = redact(report, self._secrets.known())
        try:
            run.save(report)
        except OSError as error:
            report.notes.append(f"This report could not be stored ({describe(error)}).")
        this_process.last_report = report = with_text(report)
        return report

    def end(self, run: Run, disk_limit: int) -> None:
        self._last = run
        if run.snapshot_folder.exists() or self._ended % _PRUNE_EVERY == 0:
            self.runs.prune(disk_limit, run)
        self._ended += 1

    def abandon(self, run: Run, error: BaseException) -> None:
        """A failure of ours is no verdict on the cell, and is stored only for the sake of its snapshots."""
        snapshots = run.snapshots()
        if not snapshots:
            run.remove()
            return
        info, self._last = snapshots[0].info, run
        report = Report(
            "exception", describe(error), run=run.name, phase="return",
            good_steps=info.step.count, snapshot=info.step, resumable=info.resumable,
        )  # fmt: skip
        self.file(run, report)
        if isinstance(error, GuardError):
            error.args = (f"{error} `%guard restore` has the snapshot of step {info.step.count}.",)

    def own_runs(self) -> list[Run]:
        """Newest first: this kernel's, then this notebook's before a restart, then any that ended."""
        runs = sorted(
            self.runs.available(),
            key=lambda run: (run.info.owner != this_notebook(), run.info.notebook != self._notebook),
        )
        if self._last and self._last not in runs:  # the folder was not writable, or has changed
            runs.insert(0, self._last)
        return runs

    def find(self, name: str | None) -> Run:
        """The run of that name, else the latest."""
        if name:
            return self.runs.named(name)
        if runs := self.own_runs():
            return runs[0]
        raise GuardError(f"There are no runs in {self.runs.folder} yet.")

    def to_restore(self) -> Run:
        """The latest run with work to get back. A short healthy cell since does not hide it."""
        for run in self.own_runs():
            finished = run.has_ended and run.report().kind == "ok"
            if finished and run.info.resumed_from:
                raise GuardError(
                    "That cell has since been resumed and has finished, so its snapshots are older than its "
                    f"results. To go back to one all the same: `%guard restore {run.name}`."
                )
            if not finished or run.snapshots():
                return run
        return self.find(None)


def read_report(run: Run) -> Report:
    if run.has_ended:
        return with_text(run.report())
    if run.belongs_to_another():
        raise GuardError(f"Run {run.name} is still running in another notebook.")
    return with_text(diagnose(collect_lost(run)))
