"""Private names of IPython, ipykernel, comm and ipywidgets, which all their versions have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def send_traceback(shell: Any, error: BaseException, lines: list[str]) -> None:
    shell._showtraceback(type(error), error, lines)


def replace_traceback_sender(shell: Any, send: Callable[..., None]) -> Callable[..., None]:
    """`send` gets the class, the exception and its formatted lines. Returns what it replaces."""
    real: Callable[..., None] = shell._showtraceback
    shell._showtraceback = send
    return real


def allows_stdin(kernel: Any) -> bool:
    return bool(getattr(kernel, "_allow_stdin", True))


def watch_secret_answers(kernel: Any, note: Callable[[str], None]) -> Callable[[], None]:
    """Pass each answer to `getpass`, and each of Colab's secrets, to `note`. Returns what ends that."""
    real_request, real_receive = kernel._input_request, kernel.session.recv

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
        kernel._input_request, kernel.session.recv = real_request, real_receive

    kernel._input_request, kernel.session.recv = request, receive
    return stop


def disable_pipe_for_forks(iopub_thread_class: Any) -> None:
    iopub_thread_class._setup_pipe_in = lambda thread: None


def comm_state(comm: Any) -> tuple[Any, Any, bool]:
    """Its callbacks for a message and for closing, and whether it is closed."""
    return comm._msg_callback, comm._close_callback, comm._closed


def set_comm_state(comm: Any, state: tuple[Any, Any, bool]) -> None:
    comm._msg_callback, comm._close_callback, comm._closed = state


def mark_closed(comm: Any) -> None:
    """The comm can then be dropped without telling the browser."""
    comm._closed = True


def comm_among(attributes: dict[str, Any]) -> Any:
    """The comm in a widget's `__dict__`, or None."""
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
