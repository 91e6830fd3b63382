"""The settings of one guarded run."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from colabguard.model.units import GIB

NanPolicy = Literal["stop", "warn", "off"]


@dataclass(frozen=True)
class Cadence:
    """When to take snapshots. With neither `steps` nor `seconds`, their measured cost decides."""

    enabled: bool = True
    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Options:
    """The flags of `%%guarded` and the options of `%config`, with their defaults."""

    timeout: float | None = None
    step_timeout: float | None = None
    max_memory: int | None = None
    nan: NanPolicy = "warn"
    snapshots: Cadence = field(default_factory=Cadence)
    disk_limit: int = 5 * GIB
    disk_limit_is_set: bool = False  # by the user
    resume: str | None = None  # the run to resume; "" for the last one of this cell
    why: bool = False
    blocking: bool | None = None  # CUDA_LAUNCH_BLOCKING; None: on, unless there are several GPUs
    offload: bool = True  # free the notebook's GPU memory while the child has a large copy
    notice_after: float = 30.0

    def without_limits(self) -> Options:
        """For a debugger. The machine's own memory is still watched."""
        return dataclasses.replace(self, timeout=None, step_timeout=None, max_memory=None)
