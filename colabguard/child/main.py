"""Child process: start the kernel, and have it take our two commands beside Jupyter's own."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from colabguard.child.kernel import crash_handlers
from colabguard.child.kernel.app import ChildApp
from colabguard.child.kernel.output import unbuffer_c_streams
from colabguard.child.runner import Runner
from colabguard.model.codec import decode
from colabguard.model.commands import RunCell, WarmUp
from colabguard.model.process import this_process
from colabguard.rundir.channel import Sender
from colabguard.rundir.childdir import ChildDir


def main() -> None:
    folder, channel = ChildDir(Path(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(channel, False)
    this_process.is_child = True
    unbuffer_c_streams()
    crash_handlers.protect(folder)

    app: Any = ChildApp.instance()
    app.sender = sender = Sender(channel)
    app.initialize(["-f", str(folder.connection), "--HistoryManager.enabled=False"])
    runner = Runner(app.kernel, folder, sender)

    def warm_up(stream: Any, ident: Any, message: Any) -> None:
        runner.warm_up(decode(WarmUp, message["content"]), *message["buffers"])

    async def run_cell(stream: Any, ident: Any, message: Any) -> None:
        await runner.run(decode(RunCell, message["content"]), *message["buffers"])

    app.kernel.shell_handlers.update({WarmUp.MESSAGE_TYPE: warm_up, RunCell.MESSAGE_TYPE: run_cell})
    app.start()
