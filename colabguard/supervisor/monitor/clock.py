"""The clock that time limits go by."""

from __future__ import annotations

from collections.abc import Callable

_LONGEST_GAP = 0.5  # seconds; whoever waits on this clock reads it several times as often


class AwakeClock:
    """Seconds since it was made, less the time that this process spent suspended.

    A paused container or machine sends no signal, and the system's clocks may run on through the
    pause. All that shows is a long gap between two readings, so only the start of a gap counts.
    """

    def __init__(self, system_clock: Callable[[], float]) -> None:
        self._system_clock = system_clock
        self._seconds, self._last_reading = 0.0, system_clock()

    def now(self) -> float:
        reading = self._system_clock()
        self._seconds += min(reading - self._last_reading, _LONGEST_GAP)
        self._last_reading = reading
        return self._seconds

    def set_back(self, seconds: float) -> None:
        """Return to an earlier reading, so that the time since then does not count."""
        self._seconds, self._last_reading = seconds, self._system_clock()
