"""Notebook process: start W&B's service here, before a cell that may start a run."""

from __future__ import annotations

import importlib.util
import os

from colabguard.libraries.trackers.wandb import compat
from colabguard.log import BestEffort
from colabguard.transfer.services import Service

_ADDRESS = "WANDB_SERVICE"


def _start() -> None:
    if _ADDRESS not in os.environ and importlib.util.find_spec("wandb"):
        with BestEffort("starting W&B's service"):  # the child then tries for itself, and shows the error
            compat.start_service()


SERVICE = Service(_start, _ADDRESS)
