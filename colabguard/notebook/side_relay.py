"""Notebook process: pass on what threads, callbacks and viewers show in a resident child between cells."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from colabguard.model.output import Message
from colabguard.notebook.front_end import front_ends
from colabguard.notebook.streams import Streams
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.listener import Answer, Listener


class _Stream:
    """Collects text, and sends it as one message when it is flushed."""

    def __init__(self, name: str, send: Callable[[Message], None]) -> None:
        self._name, self._send, self._parts = name, send, list[str]()
        self.write = self._parts.append

    def flush(self) -> None:
        if text := "".join(self._parts):
            self._parts.clear()
            self._send(Message("stream", {}, {"name": self._name, "text": text}, []))


class SideRelay(Listener):
    """Shows it all as the output of one request of the front end's."""

    def __init__(self, kernel: Any, parent: dict[str, Any], secrets: NotebookSecrets) -> None:
        self._kernel, self._parent = kernel, parent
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
