"""Child process: torch's own frames lie under every step, and count none."""

from __future__ import annotations

from colabguard.child.steps.support import StepSupport


class Plumbing(StepSupport):
    """Keeps the `step` of an optimizer's code from being taken for a loop's counter."""

    def has_no_loops(self, file: str) -> bool:
        return "/torch/" in file


STEPS = Plumbing()
