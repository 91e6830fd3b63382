"""Child process: an ipykernel whose output goes through the channel.

The kernel and shell classes come from the machine's IPython configuration, as the notebook's did.
On Colab the child is therefore Colab's own kernel, with its `!`, its reprs and its front-end calls.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import traitlets
from ipykernel.displayhook import ZMQDisplayHook
from ipykernel.iostream import IOPubThread
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Configurable

from colabguard.child.kernel.output import Stream
from colabguard.compat.jupyter import disable_pipe_for_forks
from colabguard.model.events import Event, MagicCalled
from colabguard.rundir.channel import STDERR, STDOUT, Sender


class ChildApp(IPKernelApp):
    """The child's kernel application."""

    sender: Sender

    def init_iopub(self, context: Any) -> None:
        # Its pipe for forks would listen on a TCP port. Forks write to the channel instead.
        disable_pipe_for_forks(IOPubThread)
        super().init_iopub(context)  # type: ignore[no-untyped-call]

    def init_io(self) -> None:
        self.iopub_thread.send_multipart = lambda parts, *args, **kwargs: self.sender.message(
            [memoryview(part).tobytes() for part in parts]
        )
        sys.stdout = Stream("stdout", STDOUT, self.sender)
        sys.stderr = Stream("stderr", STDERR, self.sender)
        self.displayhook = sys.displayhook = ZMQDisplayHook(self.session, self.iopub_socket)

    def init_poller(self) -> None:
        """The keeper watches the notebook, and needs no GIL to do it."""

    def init_code(self) -> None:
        """Start-up files are the user's code, and have run in the notebook."""


def register_stand_ins(shell: Any, send: Callable[[Event], None]) -> None:
    def guard(line: str) -> None:
        """Look after guarded cells. `%guard --help` lists the commands."""
        send(MagicCalled("guard", line))

    class ColabGuard(Configurable):
        """The options of colabguard. `%config ColabGuard` lists them."""

        directory = traitlets.Unicode().tag(config=True)  # `%config` passes over a class without one

        def update_config(self, config: Any) -> None:
            for name, value in config.get(type(self).__name__, {}).items():
                value = os.fspath(value) if isinstance(value, os.PathLike) else value
                send(MagicCalled("config", f"ColabGuard.{name} = {value!r}"))

    shell.register_magic_function(guard)
    shell.configurables.append(ColabGuard())
