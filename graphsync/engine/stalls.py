"""Finds workers that wait for each other in different groups, which no group's engine can see."""

from __future__ import annotations

from typing import Callable, Sequence

from graphsync.engine import exchange, reports
from graphsync.engine.engine import Engine
from graphsync.engine.request import Request, Transfer
from graphsync.transport.base import Transport
from graphsync.util import errors


class Stalls(Transfer):
    """The collective by which the workers find that all are stuck.

    A worker that has waited for long makes a request in an engine that serves only for that.
    Once all have, they tell each other whether they still wait.
    """

    operation, may_wait_for_ever = "stall", True

    def __init__(self, engine: Engine, others: Callable[[], Sequence[Engine]], secs: float) -> None:
        self.engine, self._others, self._secs = engine, others, secs
        self._request: Request | None = None

    def report(self) -> None:
        if self._request is None or (self._request.done and self._request.error is None):
            self._request = request = Request(self, ())
            request.waits_inline = False
            self.engine.post(request)
            self.engine.attend(request)

    def payload(self, prepared: object, room: int) -> None:
        return None

    def execute(self, transport: Transport, prepared: object, payloads: Sequence[None]) -> None:
        engines = self._others()
        own = [label for engine in engines for label in engine.stalled_in()]
        is_quiet = all(engine.quiet_secs > self._secs for engine in engines)
        waits = exchange.share_object(transport, own if is_quiet else [])
        if all(waits):
            # A round that has begun cannot be taken back, so this deadlock is final.
            error = errors.DeadlockError(reports.deadlock(self.engine.members, waits, self._secs))
            for engine in engines:
                engine.coming_failure = error
            exchange.share_object(transport, None)  # Or a slower worker would blame its peer.
            for engine in engines:
                engine.fail(error)
