"""Child process: generators of `random`, and open files, in a loop that is resumed."""

from __future__ import annotations

import io
import random
from typing import Any

from colabguard.child.resume.support import ResumeSupport


class Standard(ResumeSupport):
    """Resumes loops that use the standard library's objects."""

    def generator_state(self, value: Any) -> Any:
        return value.getstate() if type(value) is random.Random else None

    def set_generator_state(self, generator: Any, state: Any) -> None:
        generator.setstate(state)

    def survives_resuming(self, value: Any) -> bool:
        """Opening a file again would truncate it."""
        return isinstance(value, io.IOBase)


RESUME = Standard()
