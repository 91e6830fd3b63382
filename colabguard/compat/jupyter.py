"""The private names of IPython, ipykernel, comm and ipywidgets, and how their versions differ.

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


def send_traceback(shell: Any, error: BaseException, lines: list[str]) -> None:
    shell._showtraceback(type(error), error, lines)


def replace_traceback_sender(shell: Any, send: Callable[..., None]) -> Callable[..., None]:
    """Have the shell send its tracebacks through `send`, and return the function that this replaces.

    `send` gets the class, the exception and its formatted lines.
    """
    real: Callable[..., None] = shell._showtraceback
    shell._showtraceback = send
    return real


def allows_stdin(kernel: Any) -> bool:
    return bool(getattr(kernel, "_allow_stdin", True))


def watch_secret_answers(kernel: Any, note: Callable[[str], None]) -> Callable[[], None]:
    """Pass each answer to `getpass`, and each of Colab's secrets, to `note`.

    Returns a function that ends this.
    """
    real_request = kernel._input_request
    real_receive = kernel.session.recv

    def request(*args: Any, password: bool = False, **kwargs: Any) -> Any:
        answer = real_request(*args, password=password, **kwargs)
        if password:
            note(answer)
        return answer

    def receive(*args: Any, **kwargs: Any) -> Any:
        received = real_receive(*args, **kwargs)
        match received[1]:
            case {"content": {"value": {"data": {"access": True, "payload": str(secret)}}}}:
                note(secret)
        return received

    def stop() -> None:
        kernel._input_request = real_request
        kernel.session.recv = real_receive

    kernel._input_request = request
    kernel.session.recv = receive
    return stop


def disable_pipe_for_forks(iopub_thread_class: Any) -> None:
    iopub_thread_class._setup_pipe_in = lambda thread: None


def comm_state(comm: Any) -> tuple[Any, Any, bool]:
    """Return a comm's callbacks for a message and for closing, and whether it is closed."""
    return comm._msg_callback, comm._close_callback, comm._closed


def set_comm_state(comm: Any, state: tuple[Any, Any, bool]) -> None:
    comm._msg_callback, comm._close_callback, comm._closed = state


def mark_closed(comm: Any) -> None:
    """Mark a comm as closed, so that it can be dropped without telling the browser."""
    comm._closed = True


def comm_among(attributes: dict[str, Any]) -> Any:
    """Return the comm in a widget's `__dict__`, or None."""
    return attributes.get("_trait_values", {}).get("comm")


def forget_outputs(shell: Any) -> None:
    """Empty `Out`, `_` and the like."""
    for number in list(shell.user_ns["_oh"]):
        for scope in (shell.user_ns, shell.user_ns_hidden):
            scope.pop(f"_{number}", None)
    shell.user_ns["_oh"].clear()
    for name in ("_", "__", "___"):
        setattr(shell.displayhook, name, "")
        shell.push({name: ""}, interactive=False)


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
    """Return whether this frame is that of a magic which shows an exception and drops it.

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
