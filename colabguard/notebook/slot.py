"""Notebook process: the place of our one display among a cell's outputs.

A display that comes between two halves of a line cuts it for good, and with it a progress bar. One that
comes after `clear_output(wait=True)` wipes the user's output, and an Output widget swallows any.
"""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import Any

from colabguard.model.events import Message
from colabguard.notebook.streams import send_as_ours

Bundle = dict[str, Any]  # one output, by MIME type

_BLANK: Bundle = {"text/plain": ""}
_OUTPUTS = ("display_data", "execute_result", "error")
# Seconds between two redraws. Faster ones get plain text, and the fastest nothing: front ends limit the rate.
_HURRIED = 0.1
_TOO_FAST = 0.005


class Slot:
    """One display that can be updated. It must be told of each other output just before that is sent."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._id: str | None = None
        self._live: Bundle | None = None  # what to show again after the cell has wiped its output
        self._is_last = False
        self._is_line_open = False
        self._is_clear_pending = False
        self._is_hurried = False
        self._redrawn = 0.0
        self._captures: dict[str, str] = {}  # the request that each Output widget captures, by its comm

    @property
    def is_in_use(self) -> bool:
        return self._live is not None

    @property
    def needs_reserving(self) -> bool:
        """Whether an unfinished line, written now, would leave the display no place."""
        has_place = self._id is not None and not self._is_clear_pending
        return not (has_place or self._is_line_open or self._captures)

    def reserve(self) -> None:
        self.before_output()
        if self._id is None:
            self._publish(_BLANK)

    def before_output(self, *, opens_line: bool = False) -> None:
        if self._captures:
            return
        if self._is_clear_pending:
            self._forget()
        if self._id is None and self._live and not self._is_line_open:
            self._redraw(self._live)
        self._is_last = False
        self._is_line_open = opens_line

    def before_message(self, message: Message) -> None:
        if message.type in _OUTPUTS:
            self.before_output()
        elif message.type == "clear_output" and not self._captures:
            self._is_clear_pending = True
            if not message.content.get("wait"):
                self._forget()
        elif message.type == "comm_msg":
            self._note_capture(message.content)

    def _note_capture(self, content: dict[str, Any]) -> None:
        match content:
            case {"comm_id": comm, "data": {"method": "update", "state": {"msg_id": str(request)}}}:
                self._captures.pop(comm, None)
                self._captures |= {comm: request} if request else {}

    def end_captures(self) -> None:
        """End every Output widget's capture, which a child that died inside `with output:` could not do."""
        for comm in self._captures:
            self._set_capture(comm, "")
        self._captures.clear()

    def show_live(self, data: Bundle, *, is_news: bool) -> None:
        """Show the state of a running cell.

        News goes to the end of the output, where the reader looks.
        """
        self._live = data
        is_free = not (self._is_line_open or self._is_clear_pending)
        if is_news and is_free and not self._is_last:
            self._vacate()
        if self._id or is_free or is_news:
            self._publish(_brief(data) if self._is_hurried else data)

    def show_last(self, data: Bundle, *, is_needed: bool) -> None:
        """Show the final content, at the end of the output.

        Only what `is_needed` may set off a clear that is pending.
        """
        self._live = None
        if is_needed or not self._is_clear_pending:
            if self._is_clear_pending or not self._is_last:
                self._vacate()
            self._publish(data)
        else:
            self.update(data)

    def update(self, data: Bundle) -> None:
        if self._id:
            self._publish(data)

    def dismiss(self) -> None:
        """Blank the live display. It keeps its place, in case it is wanted again."""
        if self._live:
            self.update(_BLANK)
        self._live = None

    def _vacate(self) -> None:
        self.update(_BLANK)
        self._id = None

    def _forget(self) -> None:
        self._id = None
        self._is_clear_pending = False
        self._is_line_open = False

    def _redraw(self, data: Bundle) -> None:
        interval = time.monotonic() - self._redrawn
        self._is_hurried |= interval < _HURRIED
        if interval > _TOO_FAST:
            self._redrawn += interval
            self._publish(_brief(data) if self._is_hurried else data)

    def _publish(self, data: Bundle) -> None:
        is_update = self._id is not None
        if not is_update:
            self._forget()
            self._id = uuid.uuid4().hex
            self._is_last = True
        with self._past_captures():
            self._shell.display_pub.publish(data, transient={"display_id": self._id}, update=is_update)

    @contextlib.contextmanager
    def _past_captures(self) -> Iterator[None]:
        for comm in self._captures:
            self._set_capture(comm, "")
        try:
            yield
        finally:
            for comm, request in self._captures.items():
                self._set_capture(comm, request)

    def _set_capture(self, comm: str, request: str) -> None:
        data = {"method": "update", "state": {"msg_id": request}, "buffer_paths": []}
        message = Message("comm_msg", {}, {"comm_id": comm, "data": data}, [])
        send_as_ours(self._shell.kernel, message, self._shell.parent_header)


def _brief(data: Bundle) -> Bundle:
    return {"text/plain": data["text/plain"]}
