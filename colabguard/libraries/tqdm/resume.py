"""Child process: a progress bar around a loop that is resumed."""

from __future__ import annotations

from typing import Any

from colabguard.child.resume.support import ResumeSupport


class Bars(ResumeSupport):
    """Keeps the bar, as a new one would start at 0."""

    def survives_resuming(self, value: Any) -> bool:
        return type(value).__module__.startswith("tqdm")

    def may_enter_again(self, maker: str) -> bool:
        return maker.startswith("tqdm.")


RESUME = Bars()
