"""The rule for speaking up during a long wait, and for ending it."""

from __future__ import annotations

import time
from typing import Callable

from graphsync.util.errors import WaitTimeoutError
from graphsync.util.log import logger

WARN_AFTER_SECS = 30.0


class Deadline:
    """One wait: warns after 30 s and at each doubling of that, and raises at the timeout."""

    def __init__(self, timeout_secs: float | None, option: str = "init(timeout_secs=...)") -> None:
        self._began = time.monotonic()
        self._timeout_secs = timeout_secs
        self._option = option
        self._warn_at = WARN_AFTER_SECS

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    def check(self, what: str | Callable[[], str]) -> None:
        """Warns or raises, if it is time to.

        `what` completes the sentence "waited 30 s for ...", or is a function that gives that.
        """
        waited, describe = self.waited, what if callable(what) else lambda: what
        if self._timeout_secs is not None and waited >= self._timeout_secs:
            raise WaitTimeoutError(
                f"gave up after {self._timeout_secs:g} s of waiting for {describe()}. "
                f"If a wait this long is normal, raise {self._option}."
            )
        if waited >= self._warn_at:
            self._warn_at = 2 * waited
            logger.warning("graphsync: waited %.0f s so far for %s", waited, describe())
