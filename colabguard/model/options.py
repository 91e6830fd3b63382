"""The settings of one guarded run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

NanPolicy = Literal["stop", "warn", "off"]


@dataclass(frozen=True)
class Cadence:
    """When to take snapshots. With neither `steps` nor `seconds`, their measured cost decides."""

    enabled: bool = True
    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    step_timeout: float | None = None
    max_memory: int | None = None
    nan: NanPolicy = "stop"
    snapshots: Cadence = field(default_factory=Cadence)
    disk_limit: int = 0
    resume: str | None = None  # the run to resume; "" for the last one of this cell
    why: bool = False
    blocking: bool | None = None  # CUDA_LAUNCH_BLOCKING; None: on, unless there are several GPUs
    notice_after: float = 30.0
