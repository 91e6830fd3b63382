"""Child process: the shell's debugger, kept out of our frames."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any

from colabguard.child import frames
from colabguard.transfer.source.origins import OURS


def new_debugger(shell: Any, modules: dict[str, str]) -> Any:
    """After an exception it opens in the user's innermost frame, with the library's below it.

    A child has only the names that its cell uses, so `modules` adds the likes of `torch` and `np`.
    """
    for name, module in modules.items():
        if module in sys.modules:
            shell.user_ns.setdefault(name, sys.modules[module])

    class Debugger(shell.debugger_cls):  # type: ignore[misc]
        def get_stack(self, frame: FrameType | None, traceback: TracebackType | None) -> tuple[Any, int]:
            whole, _ = super().get_stack(frame, traceback)
            stack = [entry for entry in whole if not entry[0].f_code.co_filename.startswith(OURS)] or whole
            own = [at for at, (each, _) in enumerate(stack) if frames.is_users(each)]
            first, last = min(own, default=0), len(stack) - 1
            return stack[first:], (max(own, default=last) if traceback else last) - first

    return Debugger(skip=["colabguard.*"])
