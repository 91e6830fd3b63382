"""Notebook process: Colab's requests to the browser, and the box in which input for a `!command` is typed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import zmq

from colabguard.model.events import Message
from colabguard.notebook.front_end import FrontEnd, Requests
from colabguard.supervisor.listener import Answer

# Colab numbers its requests from 1 in each process. Ours keep clear of the notebook's own.
_request_numbers = itertools.count(1_000_000_000)


class ColabRequests(Requests):
    """Renumbers the child's requests, and reads the replies from the notebook's stdin."""

    def __init__(self, kernel: Any, note_secret: Callable[[str], None]) -> None:
        self._kernel = kernel
        self._note_secret = note_secret
        self._open: dict[int, tuple[int, bool]] = {}  # our number -> the child's, and is it for a secret
        self._box_is_open = False
        self._box_echoes = True

    def note(self, message: Message) -> None:
        if message.type != "colab_request":
            return
        metadata = message.metadata
        kind = message.metadata.get("colab_request_type")
        if kind in ("cell_display_stdin", "cell_remove_stdin"):
            self._box_is_open = kind == "cell_display_stdin"
        elif kind == "cell_update_stdin":
            self._box_echoes = bool(message.content["request"].get("echo", True))
        if "colab_msg_id" in metadata:
            number = next(_request_numbers)
            self._open[number] = metadata["colab_msg_id"], kind == "GetSecret"
            metadata["colab_msg_id"] = number

    def pass_replies(self, answer: Answer) -> None:
        while (self._open or self._box_is_open) and self._kernel.stdin_socket.poll(0):
            _, reply = self._kernel.session.recv(self._kernel.stdin_socket, zmq.NOBLOCK)
            value = (reply or {}).get("content", {}).get("value")
            if isinstance(value, str) and self._box_is_open:
                if not self._box_echoes:
                    self._note_secret(value.strip())
                answer(value)
            elif isinstance(value, dict) and value.get("colab_msg_id") in self._open:
                number, is_secret = self._open.pop(value["colab_msg_id"])
                if is_secret and isinstance(data := value.get("data"), dict):
                    self._note_secret(str(data.get("payload", "")))
                answer(value | {"colab_msg_id": number})


class Colab(FrontEnd):
    """Colab's front end."""

    def hosts(self, shell: Any) -> bool:
        """Return whether the shell is Colab's.

        Kaggle can import google.colab too, so it is the shell that tells.
        """
        return any(cls.__module__.startswith("google.colab") for cls in type(shell).__mro__)

    def requests(self, kernel: Any, note_secret: Callable[[str], None]) -> Requests:
        return ColabRequests(kernel, note_secret)


FRONT_END = Colab()
