"""Child process: torch as the framework that computes."""

from __future__ import annotations

import dataclasses
import mmap
from collections.abc import Callable
from pathlib import Path

import torch

from colabguard.child.steps.framework import Framework, Training
from colabguard.libraries.torch import accelerators, compat, out_of_memory
from colabguard.libraries.torch.failing_ops import failing_ops
from colabguard.libraries.torch.hooks import TorchHooks
from colabguard.libraries.torch.training import TorchTraining
from colabguard.log import BestEffort
from colabguard.model.findings import FullDevice, Runtime
from colabguard.model.report import Op
from colabguard.transfer.namespace import Namespace


class Torch(Framework):
    """torch's hooks in this child, and what they can say."""

    def __init__(self, ring: mmap.mmap, folder: Path) -> None:
        self._ring, self._hooks = ring, TorchHooks(ring, folder)
        self._first_node = 0  # of the running cell

    def describe(self, runtime: Runtime) -> Runtime:
        return dataclasses.replace(
            runtime,
            versions=runtime.versions | {"torch": str(torch.__version__)} | accelerators.versions(),
            recorder="python" if self._hooks.limitation else "native",
            limitation=self._hooks.limitation,
        )

    def training(self, namespace: Namespace) -> Training:
        with BestEffort("numbering the cell's first node"):
            self._first_node = compat.next_node_number()
        return TorchTraining(self._hooks, namespace)

    def failing_ops(self, error: BaseException) -> list[Op]:
        return failing_ops(error, self._ring) if error.__traceback__ else []

    def survey_full_device(self, error: BaseException, free_ours: Callable[[], None]) -> FullDevice | None:
        if not out_of_memory.is_about_a_full_device(error):
            return None
        found = out_of_memory.survey(error, free_ours)
        out_of_memory.free_failed_step(error, self._first_node)
        return found


FRAMEWORK = Torch
