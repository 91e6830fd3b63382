"""scikit-learn's configuration."""

from __future__ import annotations

from colabguard.transfer.process_settings import Setting

SETTINGS = {
    "sklearn": Setting(
        "The configuration of scikit-learn",
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, key, value: sklearn.set_config(**{key: value}),
    )
}
