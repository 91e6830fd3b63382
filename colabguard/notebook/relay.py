"""Notebook process: pass a child's output to the front end, and the front end's answers back."""

from __future__ import annotations

import builtins
import getpass
import itertools
from collections.abc import Callable
from typing import Any

import zmq

from colabguard.model.codec import decode
from colabguard.model.evidence import Progress
from colabguard.model.request import NonFinite
from colabguard.notebook.streams import Streams
from colabguard.notebook.view import View
from colabguard.supervisor.watch import Listener

# Colab numbers its requests from 1 in each process. Ours keep clear of the notebook's own.
_request_numbers = itertools.count(1_000_000_000)


class Relay(Listener):
    def __init__(self, shell: Any, view: View, number: int, warns: bool, secrets: set[str]) -> None:
        self._shell, self._kernel = shell, getattr(shell, "kernel", None)
        self._view, self._number, self._warns, self._secrets = view, number, warns, secrets
        self._requests: dict[int, tuple[int, bool]] = {}  # our number -> the child's, and is it for a secret
        self._held: list[dict[str, Any]] | None = None
        self._box_is_open, self._box_echoes = False, True  # where input for a `!command` is typed on Colab
        self.streams = Streams()
        self.warnings: list[str] = []

    def text(self, stream: str, text: str) -> None:
        self._view.is_last = False
        self.streams.write(stream, text)

    def progress(self, progress: Progress) -> None:
        self._view.progress(progress)

    def event(self, name: str, value: Any) -> None:
        if name == "traceback":
            self._held = []
        elif name == "secrets":
            self._secrets.update(value)
        elif name == "nonfinite" and self._warns:
            self.text("stderr", f"colabguard: {decode(NonFinite, value)}. Going on, as --nan is warn.\n")

    def warning(self, text: str) -> None:
        self.warnings.append(text)
        self.text("stderr", f"colabguard: {text}\n")
        self.streams.flush()

    def release(self) -> None:
        """Show the figures of a cell that raised, which in a plain cell come after the traceback."""
        held, self._held = self._held, None
        for message in held or ():
            self.message(message)

    def message(self, message: dict[str, Any]) -> None:
        kind, content, publisher = message["type"], message["content"], self._shell.display_pub
        if kind in ("status", "execute_input"):
            return
        if self._held is not None and kind == "display_data":
            self._held.append(message)
            return
        self.streams.flush()
        self._view.is_last &= kind.startswith(("comm_", "update_"))
        if kind in ("display_data", "update_display_data"):
            update = kind == "update_display_data"
            publisher.publish(
                content["data"], content["metadata"], transient=content.get("transient"), update=update
            )
        elif self._kernel is None:
            if kind in ("execute_result", "error"):
                print(
                    content["data"].get("text/plain", "")
                    if "data" in content
                    else "\n".join(content["traceback"])
                )
        else:
            if kind == "execute_result":
                content["execution_count"] = self._number
            elif kind == "clear_output":
                self._view.cleared()
            elif kind == "colab_request":
                self._note_request(message["metadata"], content.get("request"))
            self._kernel.session.send(
                self._kernel.iopub_socket, kind, content,
                parent=self._shell.parent_header, metadata=message["metadata"], buffers=message["buffers"],
            )  # fmt: skip

    def _note_request(self, metadata: dict[str, Any], request: Any) -> None:
        kind = metadata.get("colab_request_type")
        if kind in ("cell_display_stdin", "cell_remove_stdin"):
            self._box_is_open = kind == "cell_display_stdin"
        elif kind == "cell_update_stdin":
            self._box_echoes = bool(request.get("echo", True))
        if "colab_msg_id" in metadata:
            number = next(_request_numbers)
            self._requests[number] = metadata["colab_msg_id"], kind == "GetSecret"
            metadata["colab_msg_id"] = number

    def ask(self, prompt: str, password: bool) -> str:
        self.streams.flush()
        self._view.is_last = False
        try:
            answer = getpass.getpass(prompt) if password else builtins.input(prompt)
        except EOFError:
            return super().ask(prompt, password)
        if password:
            self._secrets.add(answer)
        return answer

    def tick(self, answer: Callable[[object], None]) -> None:
        self.streams.tick()
        while (self._requests or self._box_is_open) and self._kernel and self._kernel.stdin_socket.poll(0):
            _, reply = self._kernel.session.recv(self._kernel.stdin_socket, zmq.NOBLOCK)
            value = (reply or {}).get("content", {}).get("value")
            if isinstance(value, str) and self._box_is_open:
                if not self._box_echoes:
                    self._secrets.add(value.strip())
                answer(value)
            elif isinstance(value, dict) and value.get("colab_msg_id") in self._requests:
                number, is_secret = self._requests.pop(value["colab_msg_id"])
                if is_secret and isinstance(data := value.get("data"), dict):
                    self._secrets.add(str(data.get("payload", "")))
                answer(value | {"colab_msg_id": number})
