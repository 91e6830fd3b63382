"""Child process: an ipykernel whose output goes through the channel.

The kernel and shell classes come from the machine's IPython configuration, as the notebook's did.
On Colab the child is therefore Colab's own kernel, with its `!`, its reprs and its front-end calls.
"""

from __future__ import annotations

import sys
from typing import Any

from ipykernel.displayhook import ZMQDisplayHook
from ipykernel.iostream import IOPubThread
from ipykernel.kernelapp import IPKernelApp

from colabguard.child.kernel.output import Stream
from colabguard.compat.jupyter import disable_pipe_for_forks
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
