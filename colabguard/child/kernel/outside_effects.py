"""Child process: keep code that runs again from doing what nothing can take back: commands and uploads."""

from __future__ import annotations

import contextlib
import functools
import http.client
import linecache
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from colabguard.code import frames
from colabguard.compat.python import once_imported
from colabguard.model.errors import GuardError, Halt
from colabguard.transfer.process_settings import services

_STARTERS = ((subprocess.Popen, "__init__"), (os, "system"), (os, "forkpty"))  # IPython's `!` uses the last
_GO_BETWEENS = {"IPython", "ipykernel", "google", "pexpect", "ptyprocess", "decorator", "colabguard"}
_USES_HELPERS = {"ctypes", "platform", "uuid", "multiprocessing"}  # as `find_library` runs ldconfig
_SHELL_ESCAPE = re.compile(r"""get_ipython\(\)\.(?:system|getoutput)\((["'])(.*)\1\)""")
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "CONNECT")

Describe = Callable[..., str | None]  # gets a call's arguments, and says what it would do, if that lasts


@contextlib.contextmanager
def outside_effects_refused() -> Iterator[None]:
    """End the cell at its first command or web request that may change something, then raise GuardError."""
    refused: list[str] = []

    def refuse(owner: Any, name: str, describe: Describe) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if is_on and (effect := describe(*args, **kwargs)):
                refused.append(effect)
                raise Halt
            return real(*args, **kwargs)

        stack.callback(setattr, owner, name, real)
        setattr(owner, name, checked)

    def refuse_in_httpx(httpx: ModuleType) -> None:
        refuse(httpx.Client, "send", _httpx_request)
        refuse(httpx.AsyncClient, "send", _httpx_request)

    is_on = True
    with contextlib.ExitStack() as stack:
        for owner, name in _STARTERS:
            refuse(owner, name, _command)
        refuse(http.client.HTTPConnection, "putrequest", _http_request)
        stack.enter_context(once_imported("httpx", refuse_in_httpx))
        try:
            yield
        finally:
            is_on = False  # `from os import system` keeps a wrapper
    if refused:
        raise GuardError(
            f"It would {refused[0]} again, and that cannot be taken back. "
            "To allow it, add --rerun-commands to `%guard why`, `debug`, `repro` or `rebuild`."
        )


def switch_off_trackers() -> None:
    """Keep a replay from logging to the user's runs, or from beginning new ones."""
    for service in services():
        os.environ.pop(service.address, None)
    os.environ["WANDB_MODE"] = "disabled"


def _command(*args: Any, **kwargs: Any) -> str | None:
    """Describe the user's line that asks for a process. None if a library wants one, as for a compiler."""
    for frame in frames.outward():
        if frames.is_users(frame):
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            return "run `{}`".format(_SHELL_ESCAPE.sub(r"!\2", line) or frame.f_code.co_name)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _USES_HELPERS or not (package in sys.stdlib_module_names or package in _GO_BETWEENS):
            return None
    return None


def _http_request(connection: Any, method: str, *args: Any, **kwargs: Any) -> str | None:
    return None if method.upper() in _SAFE_METHODS else f"send a {method} request to {connection.host}"


def _httpx_request(client: Any, request: Any, **kwargs: Any) -> str | None:
    return (
        None if request.method in _SAFE_METHODS else f"send a {request.method} request to {request.url.host}"
    )
