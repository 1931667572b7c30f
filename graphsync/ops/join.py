"""The collective under `graphsync.join`."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from graphsync.engine.joining import JoinRequest
from graphsync.engine.request import JOIN, Request
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.collective import Collective
from graphsync.runtime.group import Group
from graphsync.transport.base import Transport


def wait_for_all(everyone: Group, counts_in_means: bool = False) -> int:
    """Stands in for this worker in each of its groups. Returns the rank that was the last."""
    groups = everyone.own_groups() or [everyone]
    last = lower.now_in_each([_Join(group, counts_in_means) for group in groups], JOIN)[0]
    for group in groups:
        for part in list(group.pairing.graphs):
            for op in part.ops:
                op.record.updates[0] = 0  # The workers have taken different steps.
    everyone.job_wide.joins += 1
    return last


class _Join(Collective):
    kind = operation = "join"

    def __init__(self, group: Group, counts_in_means: bool) -> None:
        super().__init__(group)
        self._counts_in_means = counts_in_means

    def request(self, values: Sequence[np.ndarray]) -> Request:
        self._request = JoinRequest(self, values)
        self._request.stand_in = lambda make: make(self.group)
        return self._request

    def payload(self, prepared: object, room: int) -> bool:
        return self._counts_in_means

    def execute(self, transport: Transport, prepared: object, payloads: Sequence[bool]) -> int:
        return self._request.last
