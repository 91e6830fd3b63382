"""Child process: refuse the commands of a cell that is run again, as nothing can take their effects back."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from colabguard.child import frames
from colabguard.child.kernel.shell import Halt
from colabguard.model.errors import GuardError

_STARTERS = ((subprocess.Popen, "__init__"), (os, "system"), (os, "forkpty"))  # IPython's `!` uses the last
_GO_BETWEENS = {"IPython", "ipykernel", "google", "pexpect", "ptyprocess", "decorator", "colabguard"}
_SHELL_ESCAPE = re.compile(r"""get_ipython\(\)\.(?:system|getoutput)\((["'])(.*)\1\)""")
_USES_HELPERS = {"ctypes", "platform", "uuid", "multiprocessing"}  # as `find_library` runs ldconfig


@contextlib.contextmanager
def commands_refused() -> Iterator[None]:
    """End the cell at its first command, and then raise GuardError."""
    refused: list[str] = []

    def guarded(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def start(*args: Any, **kwargs: Any) -> Any:
            if line := _users_line():
                refused.append(line)
                raise Halt
            return real(*args, **kwargs)

        return start

    with contextlib.ExitStack() as stack:
        for owner, name in _STARTERS:
            stack.callback(setattr, owner, name, real := getattr(owner, name))
            setattr(owner, name, guarded(real))
        yield
    if refused:
        raise GuardError(
            f"It would run a command again, whose effects cannot be taken back: `{refused[0]}`. "
            "To allow that, add --rerun-commands to `%guard why`, `debug`, `repro` or `rebuild`."
        )


def _users_line() -> str | None:
    """Return the user's line that asks for the process. None if a library wants it, as for a compiler."""
    for frame in frames.outward():
        if frames.is_users(frame):
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            return _SHELL_ESCAPE.sub(r"!\2", line) or frame.f_code.co_name
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _USES_HELPERS or not (package in sys.stdlib_module_names or package in _GO_BETWEENS):
            return None
    return None
