"""Turns SIGTERM and Ctrl-C into a request to stop."""

from __future__ import annotations

import signal
import threading
from typing import Any, Callable


class StopSignals:
    """The first signal calls `on_stop`. A second has its usual effect.

    A signal that the script handles or ignores itself is left to the script.
    """

    def __init__(self, on_stop: Callable[[], None]) -> None:
        self._on_stop = on_stop
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._handle)

    def remove(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._previous:
                number, previous = self._previous.popitem()
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)

    def _handle(self, number: int, _: Any) -> None:
        signal.signal(number, self._previous.pop(number))
        # The interrupted code may hold a lock that the callback needs.
        threading.Thread(target=self._on_stop, name="graphsync-stop", daemon=True).start()
