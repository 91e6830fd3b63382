"""Child process: which of the user's lines made which autograd node."""

from __future__ import annotations

import bisect
import sys
from types import FrameType
from typing import Any

from colabguard.code import frames
from colabguard.libraries.torch import compat
from colabguard.model.findings import NodeRange
from colabguard.model.report import Frame

_UNNUMBERED = 1 << 63  # AccumulateGrad has the largest number there is


def current_line() -> Frame | None:
    return next((frames.as_frame(frame) for frame in frames.outward() if frames.is_users(frame)), None)


class Lines:
    """A record of which of the user's lines made each autograd node.

    Nodes are numbered in the order of their making, so each line owns a range of numbers.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._lines: list[Frame] = []

    def __enter__(self) -> Lines:
        for frame in reversed(frames.users_frames()):
            frame.f_trace = self._trace
            self._note(frame)
        sys.settrace(lambda frame, event, argument: self._trace if frames.is_users(frame) else None)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._note(frame)
        elif event == "return":
            for caller in [caller for caller in frames.outward(frame) if frames.is_users(caller)][1:2]:
                self._note(caller)
        return self._trace

    def _note(self, frame: FrameType) -> None:
        if self._starts and self._starts[-1] == compat.next_node_number():  # the line before made no node
            del self._starts[-1], self._lines[-1]
        self._starts.append(compat.next_node_number())
        self._lines.append(frames.as_frame(frame))

    def of(self, sequence: int) -> Frame | None:
        index = bisect.bisect_right(self._starts, sequence) - 1
        return self._lines[index] if index >= 0 and sequence < _UNNUMBERED else None

    def ranges(self) -> list[NodeRange]:
        """Return the range of node numbers that each line owns.

        With these, the notebook looks up the node that was running after this process has died.
        """
        return [*map(NodeRange, self._starts, self._lines), NodeRange(compat.next_node_number(), None)]
