"""Child process: start the kernel, and have it take our commands beside Jupyter's own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colabguard.child.kernel.app import ChildApp, register_stand_ins
from colabguard.child.kernel.output import unbuffer_c_streams
from colabguard.child.runner import Runner
from colabguard.child.variables.resident import ResidentVariables
from colabguard.files import interposer
from colabguard.model.codec import decode
from colabguard.model.commands import (
    LoadCheckpoint,
    OffloadDevices,
    PostMortem,
    RememberReport,
    RestoreSnapshot,
    RunCell,
    SaveCheckpoint,
    WarmUp,
)
from colabguard.model.process import this_process
from colabguard.rundir.channel import Sender
from colabguard.rundir.process_dir import RESIDENT_FLAG, ChildDir
from colabguard.watch.watcher import Watcher


def main() -> None:
    folder, channel = ChildDir(Path(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(channel, False)
    this_process.is_child, this_process.folder = True, str(folder.path)
    interposer.adopt()
    os.environ.setdefault("PYTHONFAULTHANDLER", "1")  # so that a `!python train.py` dies with a stack
    unbuffer_c_streams()
    sender = Sender(channel)
    watcher = Watcher(folder, sender.event)

    app: Any = ChildApp.instance()
    app.sender = sender
    app.initialize(["-f", str(folder.connection), "--HistoryManager.enabled=False"])
    runner = Runner(app.kernel, folder, watcher, sender, is_resident=bool(os.environ.pop(RESIDENT_FLAG, "")))

    def warm_up(stream: Any, ident: Any, message: Any) -> None:
        runner.warm_up(decode(WarmUp, message["content"]), *message["buffers"])

    async def run_cell(stream: Any, ident: Any, message: Any) -> None:
        await runner.run(decode(RunCell, message["content"]), *message["buffers"])

    async def post_mortem(stream: Any, ident: Any, message: Any) -> None:
        await runner.post_mortem(decode(PostMortem, message["content"]))

    app.kernel.shell_handlers.update(
        {WarmUp.MESSAGE_TYPE: warm_up, RunCell.MESSAGE_TYPE: run_cell, PostMortem.MESSAGE_TYPE: post_mortem}
    )
    if runner.resident:
        _serve_resident(app.kernel, runner, runner.resident)
        register_stand_ins(app.kernel.shell, sender.event)
    app.start()


def _serve_resident(kernel: Any, runner: Runner, variables: ResidentVariables) -> None:
    handlers = kernel.shell_handlers

    def take(cls: Any, work: Callable[[Any], None]) -> None:
        handlers[cls.MESSAGE_TYPE] = lambda stream, ident, message: runner.serve(
            decode(cls, message["content"]), work
        )

    def note_before(kind: str) -> None:
        def handle(stream: Any, ident: Any, message: Any) -> Any:
            variables.note_other_code(message["content"]["code"] if kind == "execute_request" else None)
            return real(stream, ident, message)

        real, handlers[kind] = handlers[kind], handle

    take(LoadCheckpoint, variables.load)
    take(SaveCheckpoint, variables.save)
    take(OffloadDevices, variables.offload)
    take(RestoreSnapshot, variables.restore)
    take(RememberReport, lambda command: setattr(this_process, "last_report", command.report))
    for kind in ("execute_request", "comm_open", "comm_msg", "comm_close"):
        note_before(kind)
