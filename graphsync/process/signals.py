"""Turns the signals that announce a job's end into a request to stop."""

from __future__ import annotations

import os
import signal
import threading
import time
from typing import Any, Callable, NamedTuple

# Schedulers give their warning by the last two, as `sbatch --signal` and LSF do.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
# A signal to all processes of a host arrives directly, and again from each that passes it on.
_REPEAT_SECS = 2.0


class Stop(NamedTuple):
    """Why training ends early."""

    task: str
    number: int

    def __str__(self) -> str:
        return f"{self.task} got {signal.Signals(self.number).name}"

    @property
    def status(self) -> int:
        """What a shell reports of a process that the signal has killed."""
        return 128 + self.number

    def encode(self) -> bytes:
        return bytes([self.number]) + self.task.encode()

    @classmethod
    def decode(cls, data: bytes) -> Stop:
        return cls(data[1:].decode(), data[0])


class StopSignals:
    """The first signal of a kind calls `on_stop`. A later one has its usual effect.

    A signal that the script handles or ignores itself is left to the script.
    """

    def __init__(self, on_stop: Callable[[int], None]) -> None:
        self._on_stop = on_stop
        self._previous: dict[int, Any] = {}
        self._first_at: dict[int, float] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._handle)

    def remove(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._previous:
                number, previous = self._previous.popitem()
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)

    def _handle(self, number: int, _: Any) -> None:
        if number not in self._first_at:
            self._first_at[number] = time.monotonic()
            self._on_stop(number)
        elif time.monotonic() - self._first_at[number] > _REPEAT_SECS:
            signal.signal(number, self._previous.pop(number))
            os.kill(os.getpid(), number)
