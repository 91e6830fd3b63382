"""Each difference between the versions of IPython, ipykernel and ipywidgets that colabguard runs on.

Colab has IPython 7.34, ipykernel 6.17 and ipywidgets 7.7. Code elsewhere is the same for all versions.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import IPython


def number_cell_file(shell: Any, filename: str, number: int) -> None:
    """Make tracebacks call this file `Cell In[number]`. IPython 7 shows the file's name instead."""
    getattr(shell.compile, "_filename_map", {})[filename] = number


def keep_no_output_history(shell: Any) -> None:
    """Stop IPython 9 from keeping all printed output in memory."""
    shell._tee = lambda channel: contextlib.nullcontext()


def mend_display_of_exits(shell: Any) -> None:
    """Have IPython 7 show a `SystemExit` alone, as its formatter fails on one that another exception led to.

    Lightning answers Stop with such an exit.
    """
    formatter = shell.InteractiveTB
    if IPython.version_info < (8,):
        formatter.get_exception_only = formatter._format_exception_only


def swallows_errors(frame: FrameType) -> bool:
    """Whether this frame is that of a magic which shows an exception and drops it.

    `%time` and `%%time` do so in IPython 7. Later versions let the exception end the cell.
    """
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
        "IPython.core.magics.execution",
        "time",
    )


def set_output(shell: Any, number: int, value: object) -> None:
    """Put a value into `Out`, `_` and the like, as if the cell of this number had shown it."""
    hook = shell.displayhook
    count = shell.execution_count
    shell.execution_count += number - hook.prompt_count  # IPython 9 counts one ahead
    try:
        type(hook).update_user_ns(hook, value)
    finally:
        shell.execution_count = count


async def call_handler(handler: Callable[..., Any], *request: Any) -> None:
    """Run one of the kernel's message handlers. Which of them are coroutines depends on the version."""
    result = handler(*request)
    if inspect.isawaitable(result):
        await result


def ignore_unknown_comms(kernel: Any) -> None:
    """Stop ipykernel 7, which looks up a message's comm before any handler, from warning of unknown ones."""
    kernel.comm_manager.get_comm = kernel.comm_manager.comms.get


def warn_of_unknown_comms(kernel: Any) -> None:
    """Undo `ignore_unknown_comms`."""
    del kernel.comm_manager.get_comm


def widget_registry() -> dict[str, Any]:
    """Return this process's widgets, by the id of their comm. ipywidgets 7 keeps them on the class."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return {}
    registry: dict[str, Any] = module._instances if hasattr(module, "_instances") else module.Widget.widgets
    return registry
