"""Child process: the process settings that a cell has made, which resuming it does not make again."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle

from colabguard.log import BestEffort, OptionalFeature
from colabguard.model.units import listed
from colabguard.secrets.mask import Vault
from colabguard.transfer import process_settings
from colabguard.transfer.process_settings import Stage, services

_STAGES = (Stage.EARLY, Stage.LATE)


class CellSettings:
    """Made before the cell, and before a snapshot is applied."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._before = process_settings.capture(_STAGES)
        self._resumed: process_settings.Values = {}

    def saved(self) -> dict[str, Any]:
        """Without the trackers' runs, which end with their process, and with None for a secret."""
        now = process_settings.capture(_STAGES)
        made, saved = process_settings.difference(self._before, now), {}
        for name, setting in process_settings.in_use(_STAGES).items():
            values = self._resumed.get(name, {}) | made.get(name, {})
            values = {key: now.get(name, {}).get(key, value) for key, value in values.items()}
            if name == "environment":
                addresses = {service.address for service in services()}
                values = {
                    key: value if self._vault.mask(value) == value else None
                    for key, value in values.items()
                    if key not in addresses
                }
            if values and not setting.flush:
                with BestEffort(f"storing {name}"):
                    saved[name] = cloudpickle.dumps(values)
        return saved

    def resume(self, saved: dict[str, Any]) -> list[str]:
        """Put back the environment and the paths. Returns what to tell the user."""
        for name, setting in process_settings.in_use(_STAGES).items():
            if name in saved:
                with OptionalFeature(f"{setting.title}, as the cell had set it, could not be put back"):
                    self._resumed[name] = pickle.loads(saved[name])
        environment = self._resumed.get("environment", {})
        hidden = [key for key, value in environment.items() if value is None]
        for key in hidden:
            del environment[key]
        notes = process_settings.apply(self._resumed, process_settings.EARLY)
        if missing := [f"`{key}`" for key in hidden if key not in self._before["environment"]]:
            notes.append(f"Secrets are never stored, so the environment lacks {listed(missing)}.")
        return notes

    def apply_the_rest(self) -> list[str]:
        """Within any `with` around the loop, which would take one of these for the value to go back to."""
        return process_settings.apply(self._resumed, (Stage.LATE,))
