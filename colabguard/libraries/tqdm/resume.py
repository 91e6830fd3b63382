"""Child process: a progress bar around a loop that is resumed."""

from __future__ import annotations

from typing import Any

from colabguard.child.resume.support import ResumeSupport


class Bars(ResumeSupport):
    """Keeps the bar, as a new one would start at 0."""

    def survives_resuming(self, value: Any) -> bool:
        return type(value).__module__.startswith("tqdm")

    def length(self, value: Any) -> int | None:
        total = vars(value).get("total") if self.survives_resuming(value) else None
        return total if type(total) is int else None

    def may_enter_again(self, maker: str) -> bool:
        return maker.startswith("tqdm.")


RESUME = Bars()
