"""Notebook process: under `%guard all`, send to the child what a front end asks of the kernel.

A cell still goes through this shell, which counts it and keeps its history. All else is passed on as it is.
"""

from __future__ import annotations

import copy
import threading
from typing import Any

from tornado.ioloop import PeriodicCallback

from colabguard.compat.jupyter import call_handler, ignore_unknown_comms, warn_of_unknown_comms
from colabguard.model.errors import GuardError
from colabguard.model.events import Message
from colabguard.notebook.cells import Magic, is_marked, split
from colabguard.notebook.streams import SideRelay
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.variables.resident_child import ResidentChild

_ROUTED = (
    "execute_request", "complete_request", "inspect_request",
    "comm_info_request", "comm_open", "comm_msg", "comm_close",
)  # fmt: skip
_POLL_EVERY = 50  # milliseconds
_EMPTY_REPLIES: dict[str, dict[str, Any]] = {
    "complete_request": {"matches": [], "cursor_start": 0, "cursor_end": 0, "metadata": {}},
    "inspect_request": {"found": False, "data": {}, "metadata": {}},
    "comm_info_request": {"comms": {}},
}
_STUB = "get_ipython().magics_manager.registry['GuardMagics'].run_routed_cell()\n"


class Routing:
    """A replacement for the kernel's message handlers, in force from `install` to `remove`."""

    def __init__(
        self, shell: Any, host: ResidentChild, secrets: NotebookSecrets, turn: threading.RLock
    ) -> None:
        """Prepare to route the kernel's requests to the child of `host`.

        Whoever talks to the child holds the lock `turn`, as ipykernel 7 handles widgets on other threads.
        """
        self._shell = shell
        self._kernel = shell.kernel
        self._host = host
        self._secrets = secrets
        self._turn = turn
        self._own = {kind: self._kernel.shell_handlers[kind] for kind in _ROUTED}
        self._poller = PeriodicCallback(self._poll, _POLL_EVERY)
        self._background = SideRelay(self._kernel, shell.parent_header, secrets)
        self._diverts = False
        self.text = ""  # of the cell that is running

    def install(self) -> None:
        self._kernel.shell_handlers.update(dict.fromkeys(_ROUTED, self._handle))
        self._shell.input_transformers_cleanup.insert(0, self._divert)
        self._shell.user_expressions = self._evaluate
        ignore_unknown_comms(self._kernel)  # they are the child's
        self._poller.start()

    def remove(self) -> None:
        self._poller.stop()
        warn_of_unknown_comms(self._kernel)
        del self._shell.user_expressions
        self._shell.input_transformers_cleanup.remove(self._divert)
        self._kernel.shell_handlers.update(self._own)

    async def _handle(self, stream: Any, ident: Any, message: dict[str, Any]) -> None:
        kind = message["header"]["msg_type"]
        content = message["content"]
        if kind == "execute_request" and _is_cell(content):
            self.text = content["code"]
            self._diverts = not is_marked(content["code"])
            self._background = SideRelay(self._kernel, message, self._secrets)
        elif content.get("comm_id") not in self._kernel.comm_manager.comms:
            if (reply := self._forward(message)) is not None:
                self._kernel.session.send(
                    stream, kind.replace("_request", "_reply"), reply, message, ident=ident
                )
            return
        try:
            await call_handler(self._own[kind], stream, ident, message)
        finally:
            self._diverts = False

    def _divert(self, lines: list[str]) -> list[str]:
        """Replace a routed cell's code with the stub.

        This input transformer acts on the cell itself, and on nothing that runs within it.
        """
        return [_STUB] if self._diverts else lines

    def take_cell(self) -> str:
        """Stop diverting, and return the text that the running stub stands for."""
        self._diverts = False
        return self.text

    def _forward(self, message: dict[str, Any]) -> dict[str, Any] | None:
        """Send a request to the child, and return the content of the reply if the request takes one."""
        kind = message["header"]["msg_type"]
        content = message["content"]
        if kind == "execute_request":
            content = content | {"allow_stdin": False, "stop_on_error": False, "store_history": False}
        request = Message(
            kind, message.get("metadata") or {}, content, list(map(bytes, message.get("buffers") or ()))
        )
        relay = SideRelay(self._kernel, message, self._secrets)
        reply = None
        problem = "The child has died."
        try:
            with self._turn:
                reply = self._host.forward(request, message["header"]["msg_id"], relay)
        except (GuardError, KeyboardInterrupt) as error:
            problem = str(error)
        relay.streams.finish()
        if kind == "execute_request":
            failed = {"status": "error", "ename": GuardError.__name__, "evalue": problem, "traceback": []}
            return (reply.content if reply else failed) | {"execution_count": self._shell.execution_count - 1}
        if kind not in _EMPTY_REPLIES:
            return None
        answer = reply.content if reply else {"status": "ok", **copy.deepcopy(_EMPTY_REPLIES[kind])}
        for key, comm in self._kernel.comm_manager.comms.items() if kind == "comm_info_request" else ():
            if content.get("target_name") in (None, comm.target_name):
                answer["comms"][key] = {"target_name": comm.target_name}
        return answer

    def _evaluate(self, expressions: dict[str, str]) -> dict[str, Any]:
        """Evaluate the `user_expressions` of a cell's request in the child."""
        if not expressions:
            return {}
        request = self._kernel.session.msg(
            "execute_request", {"code": "", "silent": True, "user_expressions": expressions}
        )
        return dict((self._forward(request) or {}).get("user_expressions", {}))

    def _poll(self) -> None:
        if self._turn.acquire(blocking=False):
            try:
                self._host.poll(self._background)
                self._background.streams.flush()
            finally:
                self._turn.release()


def _is_cell(request: dict[str, Any]) -> bool:
    """Return whether a request runs a cell, and not the code of a variable viewer or a callback.

    Code that has one of our own magics always counts as a cell.
    """
    if request.get("store_history", True) and not request.get("silent"):
        return True
    return is_marked(request["code"]) or any(isinstance(part, Magic) for part in split(request["code"]))
