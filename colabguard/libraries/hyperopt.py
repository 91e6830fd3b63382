"""hyperopt: recognise a trial of a sweep."""

from __future__ import annotations

from colabguard.plugins.training import TrialRunner

STEPS = TrialRunner("hyperopt.base", "evaluate")
