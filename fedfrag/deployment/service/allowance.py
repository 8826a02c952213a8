"""How often one credential may do something."""

import threading
import time

from fedfrag.errors import FedfragError


class Busy(FedfragError):
    """The caller may try again later."""


class Allowance:
    """Each key may spend `most` at once, and earns that much back over `seconds`."""

    def __init__(self, most: int, seconds: float, what: str) -> None:
        self._most, self._rate, self._what = most, most / seconds, what
        self._left: dict[object, tuple[float, float]] = {}
        self._lock = threading.Lock()

    def spend(self, key: object) -> None:
        with self._lock:
            now = time.monotonic()
            left, then = self._left.get(key, (self._most, now))
            left = min(self._most, left + (now - then) * self._rate)
            if left < 1:
                raise Busy(f"This kit has passed the limit of {self._most:,} {self._what}. Try again later.")
            self._left[key] = left - 1, now
