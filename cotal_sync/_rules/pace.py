"""How many messages to hold ahead of a handler, given how fast it has been."""

from __future__ import annotations

MAX_AHEAD = 512
#: Seconds of work to keep queued. Anything more stays in the broker for other processes.
_HORIZON = 0.05


class Pace:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._samples = 0

    def record(self, seconds: float) -> None:
        self._samples += 1
        self._seconds += (seconds - self._seconds) / min(self._samples, 8)

    def window(self, threads: int) -> int:
        """Copies to hold, the running ones included. It grows only as fast as the evidence."""
        fits = int(threads * _HORIZON / (self._seconds + 1e-6))
        return threads + min(fits, self._samples, MAX_AHEAD)
