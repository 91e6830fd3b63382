"""A report while it is being drawn up."""

from __future__ import annotations

from dataclasses import dataclass, field

from colabguard.model.report import Frame, Kind, Stack
from colabguard.plugins.errors import Rule


@dataclass
class Draft:
    """The parts of a report that depend on how the cell failed."""

    kind: Kind
    what: str  # the headline, before the count of steps
    signal: str | None = None
    exit_code: int | None = None
    cause: str | None = None
    explanation: str | None = None
    advice: str | None = None
    origin: Frame | None = None
    errors: list[str] = field(default_factory=list)
    observations: list[str] = field(default_factory=list)
    other_stacks: list[Stack] = field(default_factory=list)

    def because(self, cause: str, explanation: str, advice: str | None = None) -> None:
        self.cause = cause
        self.explanation = explanation
        self.advice = advice

    def follows(self, rule: Rule) -> None:
        self.because(rule.cause, rule.explanation, rule.advice)
