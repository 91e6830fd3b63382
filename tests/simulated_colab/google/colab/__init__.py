"""A simulation of the parts of google.colab that a child meets. It contacts nothing."""

import itertools
import time

from google.colab import output
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython import get_ipython
from traitlets import Type

__all__ = ["Kernel", "ask", "output"]
_numbers = itertools.count(1)


class Shell(ZMQInteractiveShell):
    pass


class Kernel(IPythonKernel):
    shell_class = Type(Shell)


def load_ipython_extension(shell):
    assert isinstance(shell, Shell), "Colab's extension needs Colab's shell"


def ask(kind, request, timeout=30):
    """The request goes out on IOPub, and the reply comes in on stdin."""
    shell, number = get_ipython(), next(_numbers)
    session, stdin = shell.kernel.session, shell.kernel.stdin_socket
    metadata = {"colab_msg_id": number, "colab_request_type": kind}
    message = session.msg(
        "colab_request", {"request": request}, metadata=metadata, parent=shell.parent_header
    )
    session.send(shell.kernel.iopub_socket, message)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if stdin.poll(25) and (reply := session.recv(stdin)[1]["content"]["value"])["colab_msg_id"] == number:
            return reply["data"]
    return None
