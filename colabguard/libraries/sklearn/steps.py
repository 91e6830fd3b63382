"""Child process: recognise a trial of a scikit-learn search."""

from __future__ import annotations

from colabguard.child.steps.support import TrialRunner
from colabguard.libraries.sklearn import compat

STEPS = TrialRunner(*compat.FIT_ONE_CANDIDATE)
