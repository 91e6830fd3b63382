"""Notebook process: the last run that failed, with all that it takes to run it again."""

from __future__ import annotations

from dataclasses import dataclass

from colabguard.model.evidence import Evidence
from colabguard.model.report import Report
from colabguard.model.request import NonFinite, Request
from colabguard.rundir.runs import Run


@dataclass
class Failure:
    run: Run
    request: Request
    header: bytes
    stored: set[str]  # the large buffers among its inputs
    evidence: Evidence
    report: Report

    @property
    def nonfinite(self) -> NonFinite | None:
        """Set if that is the failure. Under `--nan warn` the cell went on, and its kind is "ok"."""
        return self.evidence.nonfinite if self.report.kind in ("nonfinite", "ok") else None

    @property
    def step(self) -> int:
        return (self.nonfinite or self.report).good_steps
