"""Notebook process: one child kernel, its sockets and its pipes.

The sockets are polled from the cell's own thread. jupyter_client's clients would need an event
loop, and on 7.4 they patch the notebook's.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from colabguard.files import interposer
from colabguard.model.commands import Command, PostMortem, RunCell, WarmUp
from colabguard.model.events import (
    Accepted,
    Building,
    Done,
    Ended,
    Event,
    InputRequest,
    Message,
    Output,
    Preloading,
    ResultsWritten,
    Running,
    RuntimeChanged,
    WarmedUp,
    decode_event,
)
from colabguard.model.findings import Runtime
from colabguard.rundir.channel import EVENT, MESSAGE, STDOUT, Decoder, split_message
from colabguard.rundir.journal import undo_left_over
from colabguard.rundir.process_dir import RESIDENT_FLAG, ChildDir, map_file
from colabguard.rundir.scoreboard import Scoreboard
from colabguard.supervisor.monitor.time_limits import AwakeClock
from colabguard.supervisor.process.scratch import Scratch
from colabguard.supervisor.process.supervised import SupervisedProcess, open_pipe, read_pipe
from colabguard.transfer import process_settings

# Without the working directory on the path: a `random.py` there must not break the start.
_LAUNCH = (
    f"import sys; sys.path[:] = [*filter(None, sys.path), {str(Path(__file__).parents[3])!r}]; "
    "from colabguard.child.main import main; main()"
)
News = Output | Message | InputRequest | Event


class Child:
    """A child kernel that has been started. It keeps what the child has said of itself."""

    def __init__(
        self, scratch: Scratch, blocking: bool | None, hash_secret: str, *, is_resident: bool
    ) -> None:
        self.is_resident = is_resident
        self.on_event: Callable[[Event], None] | None = None  # whoever happens to be reading
        self.blocking = blocking
        self.environment = process_settings.start_environment()
        self.runtime = Runtime(blocks_launches=blocking is not False)  # until it has counted the GPUs
        self.preloading: str | None = None  # the package that it is importing
        self.is_building = False
        self.holds_frames = False
        self.cells = 0
        self.runs_a_cell = False
        self.sources: set[str] = set()  # the names of those that it has
        self.imports: set[str] = set()
        self._owed = 0  # commands that it has not finished
        self._decoder = Decoder()
        self.folder = ChildDir(scratch.folder("child"))
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            undo.callback(undo_left_over, str(self.folder.path))
            self.folder.create()
            self.ring = map_file(self.folder.ring)
            self.board = Scoreboard(map_file(self.folder.board))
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
            environment = (
                process_settings.CHILD_DEFAULTS
                | os.environ
                | {"CUDA_LAUNCH_BLOCKING": str(int(self.runtime.blocks_launches))}
            )
            environment |= {RESIDENT_FLAG: "1"} if is_resident else {}
            if library := interposer.build(scratch.path):
                environment |= interposer.preloading(library, environment)
            environment |= interposer.hashing(hash_secret, is_preloaded=library is not None)
            try:
                self.process = SupervisedProcess(command, environment, scratch.path, pass_fds=[theirs])
            finally:
                os.close(theirs)
            undo.callback(self.process.close)
            self.close = undo.pop_all().close
        self._poller = zmq.Poller()
        for source in (self._stdin, self._channel, *self.process.fds):
            self._poller.register(source, zmq.POLLIN)

    def _connect(self, url: str) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        socket.identity = self._session.bsession
        socket.linger = 0
        socket.reconnect_ivl = 20
        socket.connect(url)
        return socket

    @property
    def is_idle(self) -> bool:
        return not self._owed

    @property
    def has_died(self) -> bool:
        return self.process.returncode is not None

    def send(self, command: Command, buffers: Sequence[bytes] = (), message_id: str | None = None) -> None:
        """Send a command to the child, without waiting for it to be carried out.

        A cell takes the id of the notebook's own request as `message_id`, as Output widgets go by that.
        """
        message = self._session.msg(command.MESSAGE_TYPE)
        if message_id:
            message["msg_id"] = message_id
            message["header"]["msg_id"] = message_id
        # ASCII JSON, because a path may hold lone surrogates.
        message["content"] = json.dumps(command, default=vars).encode()
        self._session.send(self._shell, message, buffers=list(buffers))
        self._owed += 1
        if isinstance(command, RunCell):
            self.cells += 1
            self.sources.update(command.sources)
        elif isinstance(command, WarmUp):
            self.imports.update(command.imports)

    def drop_frames(self) -> None:
        """Tell the child to free the frames of the last exception.

        That can take it seconds, as when a loader waits for its workers.
        """
        if self.holds_frames and not self.has_died:
            self.holds_frames = False
            self.send(PostMortem(opens=False))

    def forward(self, request: Message, message_id: str) -> None:
        """Pass a request of the front end on to the child.

        It has been dealt with once the child's status for it is idle.
        """
        message = self._session.msg(request.type, request.content, metadata=request.metadata)
        message["msg_id"] = message_id
        message["header"]["msg_id"] = message_id
        self._session.send(self._shell, message, buffers=list(request.buffers))

    def reply_to(self, message_id: str, timeout: float) -> Message | None:
        while self._shell.poll(int(timeout * 1000)):
            if (reply := _unpack(self._shell.recv_multipart())).parent_id == message_id:
                return reply
        return None

    def answer(self, value: object) -> None:
        self._session.send(self._stdin, "input_reply", {"value": value})

    def link(self, run: Path | None) -> None:
        """Tell the child where snapshots go, and the keeper where the evidence goes if the notebook dies."""
        with contextlib.suppress(OSError):
            self.folder.current_run.unlink(missing_ok=True)
            if run:
                self.folder.current_run.symlink_to(run)

    def read(self, timeout: float) -> list[News]:
        """Wait for news or for death, and return all that has come."""
        ready = dict(self._poller.poll(int(timeout * 1000)))
        # The channel is read first and returned last: what C wrote before an event then precedes it.
        data = read_pipe(self._channel)
        pipes = Output("fd1", read_pipe(self.process.stdout)), Output("fd2", read_pipe(self.process.stderr))
        native = [output for output in pipes if output.data]
        news = list[News]()
        for kind, payload in self._decoder.feed(data):
            if kind == EVENT:
                event = decode_event(payload)
                self._note(event)
                news += [*native, event]
                native = []
            elif kind == MESSAGE:
                news.append(_unpack(split_message(payload)))
            else:
                news.append(Output("stdout" if kind == STDOUT else "stderr", payload))
        news += native
        if self._stdin in ready:
            request = _unpack(self._stdin.recv_multipart()).content
            news.append(InputRequest(request["prompt"], request.get("password", False)))
        return news

    def wait(
        self, until: Callable[[], object], read: Callable[[], object], patience: float = math.inf
    ) -> Iterator[float]:
        """Call `read` until something holds, the child has died or the time is up.

        Yields the seconds waited between two calls. A dead child is read once more, for its last words.
        """
        clock = AwakeClock(time.monotonic)
        if until():
            return
        while True:
            has_died = self.has_died
            read()
            if has_died or until() or clock.now() > patience:
                return
            yield clock.now()

    def _note(self, event: Event) -> None:
        if isinstance(event, WarmedUp | Done):
            self._owed -= 1
        if isinstance(event, Accepted | Done):
            self.runs_a_cell = isinstance(event, Accepted)
        if isinstance(event, WarmedUp | Running | Ended | RuntimeChanged):
            self.runtime = event.runtime
        elif isinstance(event, Preloading):
            self.preloading = event.package
        elif isinstance(event, ResultsWritten):
            self.holds_frames = event.holds_frames
        elif isinstance(event, Building):
            self.is_building = event.has_begun
        if self.on_event:
            self.on_event(event)


def early_settings() -> bytes:
    """Return the first buffer of a command: the settings that the child's imports depend on."""
    return pickle.dumps(process_settings.capture(process_settings.EARLY))


def _unpack(parts: list[bytes]) -> Message:
    header, parent, metadata, content, *buffers = parts[parts.index(b"<IDS|MSG>") + 2 :]
    return Message(
        json.loads(header)["msg_type"],
        json.loads(metadata),
        json.loads(content.decode(errors="replace")),
        buffers,
        json.loads(parent).get("msg_id"),
    )
