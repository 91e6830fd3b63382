"""A simulation of the parts of google.colab that a child meets. It contacts nothing."""

import itertools
import os
import subprocess
import time

from google.colab import _interactive_table_hint_button, output
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython import get_ipython
from traitlets import Type

__all__ = ["Kernel", "ask", "output"]
_numbers = itertools.count(1)


class Shell(ZMQInteractiveShell):
    def system_piped(self, command):
        """What is typed into the command's box arrives on stdin, as plain strings."""
        _send("cell_display_stdin", {})
        with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            _send("cell_update_stdin", {"echo": "read -s" not in command})
            while process.poll() is None:
                if isinstance(typed := _receive(), str):
                    os.write(process.stdin.fileno(), typed.encode())
            print(process.stdout.read().decode(), end="")
        _send("cell_remove_stdin", {})

    system = system_piped


class Kernel(IPythonKernel):
    shell_class = Type(Shell)


def load_ipython_extension(shell):
    assert isinstance(shell, Shell), "Colab's extension needs Colab's shell"
    _interactive_table_hint_button.enable()


def _send(kind, request, **metadata):
    shell = get_ipython()
    session, metadata = shell.kernel.session, metadata | {"colab_request_type": kind}
    message = session.msg(
        "colab_request", {"request": request}, metadata=metadata, parent=shell.parent_header
    )
    session.send(shell.kernel.iopub_socket, message)


def _receive():
    kernel = get_ipython().kernel
    return (
        kernel.session.recv(kernel.stdin_socket)[1]["content"]["value"]
        if kernel.stdin_socket.poll(25)
        else None
    )


def ask(kind, request, timeout=30):
    """The request goes out on IOPub, and the reply comes in on stdin."""
    _send(kind, request, colab_msg_id=(number := next(_numbers)))
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if isinstance(reply := _receive(), dict) and reply["colab_msg_id"] == number:
            return reply["data"]
    return None
