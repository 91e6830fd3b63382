"""Notebook process: pass the child's output on to the page, in order and within bounds."""

from __future__ import annotations

import sys
import time
import types
from collections.abc import Callable
from typing import Any

from colabguard.model.events import Message
from colabguard.model.units import MIB, size_text
from colabguard.notebook.front_end import front_ends
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.listener import Answer, Listener

_ALLOWANCE = 16 * MIB
_PER_SECOND = 20_000
_TAIL = 20_000
_MOST_SWITCHES = 100  # per tick; each costs a round trip to the kernel's output thread


class Streams:
    """The notebook's stdout and stderr, with a cap on a flood of output."""

    def __init__(self, files: Any = sys) -> None:
        """Set up to write to the `stdout` and `stderr` attributes of `files`."""
        self._files = files
        self._began = time.monotonic()
        self._written = 0
        self._dropped = 0
        self._tail: list[tuple[str, str]] = []
        self._pending: str | None = None
        self._switches = 0

    def write(self, stream: str, text: str) -> None:
        room = _ALLOWANCE + _PER_SECOND * (time.monotonic() - self._began) - self._written
        if self._dropped and room > 10 * _TAIL:
            self.finish()
        if self._dropped or len(text) > room:
            self._drop(stream, text)
        else:
            self._write(stream, text)

    def _write(self, stream: str, text: str) -> None:
        if self._pending not in (None, stream) and self._switches < _MOST_SWITCHES:
            self._switches += 1
            self.flush()
        getattr(self._files, stream).write(text)
        self._pending = stream
        self._written += len(text)

    def _drop(self, stream: str, text: str) -> None:
        self._dropped += len(text)
        earlier = self._tail.pop()[1] if self._tail and self._tail[-1][0] == stream else ""
        self._tail = [*self._tail[-3:], (stream, (earlier + text[-_TAIL:])[-_TAIL:])]

    def flush(self) -> None:
        if self._pending:
            getattr(self._files, self._pending).flush()
        self._pending = None

    def tick(self) -> None:
        self._switches = 0
        self.flush()

    def finish(self) -> None:
        """Write the end of any flood of output, and flush.

        The end is shown, as the last words are the ones that matter.
        """
        if omitted := self._dropped - sum(len(text) for _, text in self._tail):
            self._write("stderr", f"\n[colabguard left out {size_text(omitted)} of output]\n")
        for stream, text in self._tail:
            self._write(stream, text)
        self._tail = []
        self._dropped = 0
        self.flush()


class _Stream:
    """A stream that collects text, and sends it as one message when it is flushed."""

    def __init__(self, name: str, send: Callable[[Message], None]) -> None:
        self._name = name
        self._send = send
        self._parts = list[str]()
        self.write = self._parts.append

    def flush(self) -> None:
        if text := "".join(self._parts):
            self._parts.clear()
            self._send(Message("stream", {}, {"name": self._name, "text": text}, []))


class SideRelay(Listener):
    """A listener that shows all that the child sends as the output of one request from the front end."""

    def __init__(self, kernel: Any, parent: dict[str, Any], secrets: NotebookSecrets) -> None:
        self._kernel = kernel
        self._parent = parent
        self._requests = [
            front_end.requests(kernel, secrets.collection.add_answer) for front_end in front_ends()
        ]
        self.streams = Streams(
            types.SimpleNamespace(**{name: _Stream(name, self._send) for name in ("stdout", "stderr")})
        )

    def text(self, stream: str, text: str) -> None:
        self.streams.write(stream, text)

    def message(self, message: Message) -> None:
        if message.type not in ("status", "execute_input"):
            self.streams.flush()
            for requests in self._requests:
                requests.note(message)
            self._send(message)

    def tick(self, answer: Answer) -> None:
        self.streams.tick()
        for requests in self._requests:
            requests.pass_replies(answer)

    def _send(self, message: Message) -> None:
        send_as_ours(self._kernel, message, self._parent)


def send_as_ours(kernel: Any, message: Message, parent: dict[str, Any]) -> None:
    kernel.session.send(
        kernel.iopub_socket,
        message.type,
        message.content,
        parent=parent,
        metadata=message.metadata,
        buffers=message.buffers,
    )
