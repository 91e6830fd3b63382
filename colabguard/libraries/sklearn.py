"""scikit-learn: its configuration, and the trials of its searches."""

from __future__ import annotations

from colabguard.plugins.training import TrialRunner
from colabguard.transfer.process_settings import Setting

FIT_ONE_CANDIDATE = "sklearn.model_selection._validation", "_fit_and_score"  # its module and its name

SETTINGS = {
    "sklearn": Setting(
        "The configuration of scikit-learn",
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, key, value: sklearn.set_config(**{key: value}),
    )
}

STEPS = TrialRunner(*FIT_ONE_CANDIDATE)
