"""What the public functions need to know of the process that they are called in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from colabguard.model.report import Report


@dataclass
class Process:
    """The state behind `colabguard.last_report` and `colabguard.step`."""

    is_child: bool = False
    last_report: Report | None = None
    on_step: Callable[[dict[str, object]], None] | None = None


this_process = Process()
