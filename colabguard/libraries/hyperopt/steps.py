"""Child process: recognise a trial of hyperopt."""

from __future__ import annotations

from colabguard.child.steps.support import TrialRunner

STEPS = TrialRunner("hyperopt.base", "evaluate")
