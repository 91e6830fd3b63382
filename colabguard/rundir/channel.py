"""The channel: one pipe that carries the child's prints, Jupyter messages and events, in order.

ipykernel hands output to a thread, so the last words before a crash never leave the process.
Here every write has reached the kernel's pipe buffer by the time it returns. Chunks are at most
PIPE_BUF long, which keeps them whole when forked workers write too.
"""

from __future__ import annotations

import os
import select
import struct
import threading
from collections.abc import Iterator, Sequence

from colabguard.model.events import Event, encode_event

STDOUT, STDERR, MESSAGE, EVENT = range(4)
_HEADER = struct.Struct("<BH")  # kind, length
_WRITER = struct.Struct("<Q?")  # leads each chunk of a message or event: who writes, and is there more
_ROOM = select.PIPE_BUF - _HEADER.size


class Sender:
    """The child's end of the channel."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def text(self, kind: int, data: bytes) -> None:
        if len(data) <= _ROOM:
            os.write(self._fd, _HEADER.pack(kind, len(data)) + data)
        else:
            for at in range(0, len(data), _ROOM):
                self.text(kind, data[at : at + _ROOM])

    def message(self, parts: Sequence[bytes]) -> None:
        self._whole(MESSAGE, b"".join(struct.pack("<Q", len(part)) + part for part in parts))

    def event(self, event: Event) -> None:
        self._whole(EVENT, encode_event(event))

    def _whole(self, kind: int, data: bytes) -> None:
        # An empty chunk first: it discards what an interrupted call of this thread left unfinished.
        writer = threading.get_native_id()
        room = _ROOM - _WRITER.size
        self.text(kind, _WRITER.pack(writer, True))
        for at in range(0, len(data), room):
            self.text(kind, _WRITER.pack(writer, at + room < len(data)) + data[at : at + room])


class Decoder:
    """The notebook's end of the channel, which joins chunks again."""

    def __init__(self) -> None:
        self._rest = b""
        self._unfinished: dict[int, list[bytes]] = {}

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield (kind, payload). Neighbouring text of one stream comes as one payload."""
        data = self._rest + data
        at = 0
        text: list[bytes] = []
        text_kind = STDOUT
        size = len(data)
        unpack = _HEADER.unpack_from
        while at + _HEADER.size <= size:
            kind, length = unpack(data, at)
            end = at + _HEADER.size + length
            if end > size:
                break
            payload = data[end - length : end]
            at = end
            if kind != text_kind and text:
                yield text_kind, b"".join(text)
                text = []
            if kind <= STDERR:
                text_kind = kind
                text.append(payload)
            elif length >= _WRITER.size and (whole := self._assemble(payload)) is not None:
                yield kind, whole
        self._rest = data[at:]
        if text:
            yield text_kind, b"".join(text)

    def _assemble(self, chunk: bytes) -> bytes | None:
        writer, more = _WRITER.unpack_from(chunk)
        if len(chunk) == _WRITER.size:
            self._unfinished[writer] = []
        self._unfinished.setdefault(writer, []).append(chunk[_WRITER.size :])
        return None if more else b"".join(self._unfinished.pop(writer))


def split_message(payload: bytes) -> list[bytes]:
    parts = []
    at = 0
    while at + 8 <= len(payload):
        end = at + 8 + struct.unpack_from("<Q", payload, at)[0]
        parts.append(payload[at + 8 : end])
        at = end
    return parts
