"""A limit on the time that a search may spend on the vendor's compiler."""

from __future__ import annotations

import time


class OutOfTime(Exception):
    """The budget ended before the answer was known."""


class Budget:
    """Seconds from now."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()

    @property
    def spent(self) -> float:
        """The seconds so far."""
        return time.monotonic() - self._start

    def left(self, reserve: float = 0) -> float:
        """The seconds that remain beyond `reserve`. Raises OutOfTime if there are none."""
        seconds = self.seconds - self.spent - reserve
        if seconds <= 0:
            raise OutOfTime
        return seconds
