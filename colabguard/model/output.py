"""What a child shows or asks, as opposed to the events of the protocol."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

# What Python printed, or what native code and subprocesses wrote to a file descriptor.
Outlet = Literal["stdout", "stderr", "fd1", "fd2"]


@dataclass(frozen=True)
class Output:
    """Text, which may end in the middle of a character."""

    origin: Outlet
    data: bytes


@dataclass(frozen=True)
class Message:
    """A Jupyter message for the front end: a display, a result or a widget's state."""

    type: str
    metadata: dict[str, Any]
    content: dict[str, Any]
    buffers: list[bytes]
    parent_id: str | None = None  # of the request that led to it


@dataclass(frozen=True)
class InputRequest:
    """The cell has called `input` or `getpass`."""

    prompt: str
    password: bool
