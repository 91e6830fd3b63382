"""Child process: an ipykernel that takes two more kinds of request, to warm up and to run a cell.

The kernel and shell classes come from the machine's IPython configuration, as the notebook's did.
On Colab the child is therefore Colab's own kernel, with its `!`, its reprs and its front-end calls.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from ipykernel.displayhook import ZMQDisplayHook
from ipykernel.iostream import IOPubThread
from ipykernel.kernelapp import IPKernelApp

from colabguard.child import last_words
from colabguard.child.output import Stream, unbuffer_c_streams
from colabguard.child.runner import Runner
from colabguard.model.process import this_process
from colabguard.rundir.channel import STDERR, STDOUT, Sender
from colabguard.rundir.childdir import ChildDir


class ChildApp(IPKernelApp):
    sender: Sender

    def init_iopub(self, context: Any) -> None:
        # Its pipe for forks would listen on a TCP port. Forks write to the channel instead.
        IOPubThread._setup_pipe_in = lambda thread: None  # type: ignore[method-assign]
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


def main() -> None:
    folder, channel = ChildDir(Path(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(channel, False)
    this_process.is_child = True
    unbuffer_c_streams()
    last_words.protect(folder)
    app: Any = ChildApp.instance()
    app.sender = Sender(channel)
    app.initialize(["-f", str(folder.connection), "--HistoryManager.enabled=False"])
    runner = Runner(app.kernel, folder, app.sender)
    app.kernel.shell_handlers.update(colabguard_warm=runner.warm, colabguard_run=runner.run)
    app.start()
