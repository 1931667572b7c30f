"""Turns: for data that something else moves, and that it pairs by launch order alone.

Asking for a turn is a collective, so the workers agree on identity and shape before NCCL sees
anything, and all get their turns in one order. A turn begins when the one before it has ended.
"""

from __future__ import annotations

import collections
import threading
import time
from typing import Any, Callable, Sequence

from graphsync import errors
from graphsync.transport import reports
from graphsync.transport.base import Transport
from graphsync.transport.engine import Engine
from graphsync.transport.request import Request, Terms, digest

_WATCH_SECS = 0.25


class Turn(Request):
    def __init__(self, turnstile: Turnstile, terms: Terms, on_server: bool) -> None:
        super().__init__()
        self._turnstile, self._terms, self._on_server = turnstile, terms, on_server
        self.signature = digest(terms)

    def terms(self) -> Terms:
        return self._terms

    def note(self, room: int) -> bool:
        return self._on_server

    def execute(self, transport: Transport, notes: Sequence[Any]) -> list[int]:
        return [rank for rank, on_server in enumerate(notes) if not on_server]

    def finish(self, result: Any = None, error: errors.RunError | None = None) -> None:
        if result:
            error = errors.MismatchError(
                f"{self.label} uses NCCL, which the Session of {reports.name_workers(result)} "
                "cannot run. Use graphsync.Session(config), or tf.Session(graphsync.target(), "
                'config=graphsync.session_config(config)). With init(backend="host") any will do.'
            )
        if error is None:
            self._turnstile.join(self)
        else:
            self.begin(error)

    def begin(self, error: errors.RunError | None = None) -> None:
        super().finish([], error)


class Turnstile:
    """It also keeps watch, since an op that is stuck in NCCL cannot notice anything itself."""

    def __init__(
        self, engine: Engine, limit_secs: float | None, on_stuck: Callable[[errors.RunError], None]
    ) -> None:
        self._engine, self._limit_secs, self._on_stuck = engine, limit_secs, on_stuck
        self._line: collections.deque[Turn] = collections.deque()
        self._lock = threading.Lock()
        self._since = 0.0
        threading.Thread(target=self._watch, name="graphsync-turns", daemon=True).start()

    @property
    def holder(self) -> str | None:
        with self._lock:
            return self._line[0].label if self._line else None

    def join(self, turn: Turn) -> None:
        with self._lock:
            self._line.append(turn)
            if len(self._line) == 1:
                self._begin_first()

    def release(self) -> None:
        with self._lock:
            if self._line:
                self._line.popleft()
            if self._line:
                self._begin_first()

    def _begin_first(self) -> None:
        self._since = time.monotonic()
        self._line[0].begin()

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECS)
            error, holder = self._engine.failure, self.holder
            if holder is None:
                if error is not None:
                    return
                continue
            if error is None and self._limit_secs is not None:
                if time.monotonic() - self._since > self._limit_secs:
                    error = errors.DeadlockError(
                        f"deadlock: every worker has agreed to launch {holder} through NCCL, and "
                        f"it has not completed in {self._limit_secs:g} s. Perhaps the step failed "
                        "on one worker, or they do not all run the same collectives in each run."
                    )
            if error is not None:
                with self._lock:
                    for turn in list(self._line)[1:]:
                        turn.begin(error)
                    self._line.clear()
                return self._on_stuck(error)
