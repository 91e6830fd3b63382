"""Notebook process: one child kernel, its sockets and its pipes.

The sockets are polled from the cell's own thread. jupyter_client's clients would need an event
loop, and on 7.4 they patch the notebook's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from colabguard.model.request import Request
from colabguard.rundir.board import Board
from colabguard.rundir.channel import EVENT, MESSAGE, STDOUT, Decoder, split_message
from colabguard.rundir.childdir import ChildDir, map_file
from colabguard.rundir.homes import CURRENT_RUN
from colabguard.supervisor.kept import Kept, open_pipe, read_pipe
from colabguard.supervisor.scratch import Scratch
from colabguard.transfer import ambient

# Without the working directory on the path: a `random.py` there must not break the start.
_LAUNCH = (
    f"import sys; sys.path[:] = [*filter(None, sys.path), {str(Path(__file__).parents[2])!r}]; "
    "from colabguard.child.kernel import main; main()"
)
# ("stdout" or "stderr", bytes), ("fd1" or "fd2", bytes), ("message" or "input", dict), or an event.
Item = tuple[str, Any]


class Child:
    def __init__(self, scratch: Scratch, blocking: bool | None, torch_problem: str = "") -> None:
        self.blocking, self.environment = blocking, ambient.start_environment()
        self.blocks_launches = blocking is not False  # until the child has counted the GPUs
        self.is_importing_torch, self._torch_problem = False, torch_problem
        self.cells = 0
        self.versions: dict[str, str] = {}
        self.sources: set[str] = set()  # the names of those that it has
        self.imports: set[str] = set()
        self._owed = 0  # requests that it has not finished
        self._decoder = Decoder()
        self.folder = ChildDir(scratch.folder("child"))
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            self.folder.create()
            self.ring, self.board = map_file(self.folder.ring), Board(map_file(self.folder.board))
            self._session = Session(key=secrets.token_hex(16).encode())
            address = str(self.folder.path / "s")
            _, ports = write_connection_file(
                str(self.folder.connection), ip=address, key=self._session.key, transport="ipc"
            )
            self._shell = undo.enter_context(self._connect(f"ipc://{address}-{ports['shell_port']}"))
            self._stdin = undo.enter_context(self._connect(f"ipc://{address}-{ports['stdin_port']}"))
            self._channel, theirs = open_pipe()
            undo.callback(os.close, self._channel)
            command = [sys.executable, "-c", _LAUNCH, str(self.folder.path), str(theirs)]
            environment = os.environ | {"CUDA_LAUNCH_BLOCKING": str(int(self.blocks_launches))}
            try:
                self.process = Kept(command, environment, scratch.path, pass_fds=[theirs])
            finally:
                os.close(theirs)
            undo.callback(self.process.close)
            self.close = undo.pop_all().close
        self._poller = zmq.Poller()
        for source in (self._stdin, self._channel, *self.process.fds):
            self._poller.register(source, zmq.POLLIN)

    def _connect(self, url: str) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        socket.identity, socket.linger, socket.reconnect_ivl = self._session.bsession, 0, 20
        socket.connect(url)
        return socket

    @property
    def is_idle(self) -> bool:
        return not self._owed

    @property
    def has_died(self) -> bool:
        return self.process.returncode is not None

    def warm(self, imports: list[str]) -> None:
        self.imports.update(imports)
        content = {"imports": imports, "blocking": self.blocking, "torch_problem": self._torch_problem}
        self._request("colabguard_warm", content, pickle.dumps(ambient.capture(ambient.EARLY)))

    def run(self, request: Request, header: bytes, parent_id: str | None) -> None:
        """The request takes the id of the notebook's own, which Output widgets go by."""
        self._request("colabguard_run", dataclasses.asdict(request), header, parent_id)

    def _request(
        self, kind: str, content: dict[str, Any], data: bytes, message_id: str | None = None
    ) -> None:
        message = self._session.msg(kind, content)
        if message_id:
            message["msg_id"] = message["header"]["msg_id"] = message_id
        # ASCII JSON, because a path may hold lone surrogates.
        message["content"] = json.dumps(content).encode()
        self._session.send(self._shell, message, buffers=[data])
        self._owed += 1

    def answer(self, value: object) -> None:
        self._session.send(self._stdin, "input_reply", {"value": value})

    def link(self, run: Path | None) -> None:
        """Tell the keeper where the evidence goes if the notebook dies."""
        with contextlib.suppress(OSError):
            (self.folder.path / CURRENT_RUN).unlink(missing_ok=True)
            if run:
                (self.folder.path / CURRENT_RUN).symlink_to(run)

    def read(self, timeout: float) -> Iterator[Item]:
        """Wait for news or for death, and yield all that has come."""
        ready = dict(self._poller.poll(int(timeout * 1000)))
        # The channel is read first and yielded last: what C wrote before an event then precedes it.
        data = read_pipe(self._channel)
        native = [("fd1", read_pipe(self.process.stdout)), ("fd2", read_pipe(self.process.stderr))]
        for kind, payload in self._decoder.feed(data):
            if kind == EVENT:
                yield from (item for item in native if item[1])
                native = []
                name, value = json.loads(payload)
                self._owed -= name in ("warm", "done")
                if name in ("warm", "running", "versions"):
                    self.versions = value
                elif name == "blocking":
                    self.blocks_launches = value
                elif name == "importing torch":
                    self.is_importing_torch = value
                yield name, value
            elif kind == MESSAGE:
                yield "message", _unpack(split_message(payload))
            else:
                yield "stdout" if kind == STDOUT else "stderr", payload
        yield from (item for item in native if item[1])
        if self._stdin in ready:
            yield "input", _unpack(self._stdin.recv_multipart())["content"]


def _unpack(parts: list[bytes]) -> dict[str, Any]:
    header, _, metadata, content, *buffers = parts[parts.index(b"<IDS|MSG>") + 2 :]
    return {
        "type": json.loads(header)["msg_type"],
        "metadata": json.loads(metadata),
        "content": json.loads(content.decode(errors="replace")),
        "buffers": buffers,
    }
