"""Runs the collectives of the workers that still train, while the others wait in `join`."""

from __future__ import annotations

from typing import Any, Callable

from graphsync.engine import reports
from graphsync.engine.agreement import Row
from graphsync.engine.request import Request, ShareObject
from graphsync.transport.base import Transport
from graphsync.util import errors


class JoinRequest(Request):
    """A call of `join`. Its payload says whether means still count this worker, with zeros."""

    stand_in: Callable[[Any], Request]  # From what a transfer's `stand_in` has given.
    last: int  # The worker that was the last to join.


def serve(
    transport: Transport, share: ShareObject, members: reports.Members, row: Row, joins: Row
) -> errors.RunError | None:
    """Runs the `row` with stand-ins for the workers in `joins`, or returns why it cannot run.

    All workers call it together, and each is in one of the two rows.
    """
    active, request = sorted(row.entries), row.request
    joined = [rank for rank in sorted(joins.entries) if rank not in row.entries]
    if len({entry.signature for entry in row.entries.values()}) > 1:
        views = share(request and (request.label, request.terms()))
        columns: list[Any] = [[each[rank] for rank in active] for each in members]
        those = reports.Members(*columns)
        return errors.MismatchError(reports.mismatch(those, *zip(*filter(None, views))))
    mine = None
    if request is not None and transport.rank == active[0]:
        mine = request.label, request.transfer.stand_in(request.layout, joined)
    label, make = share(mine)[active[0]]
    if make is None:
        return errors.MismatchError(reports.cannot_serve(members, label, active, joined))
    if request is None:
        assert isinstance(joins.request, JoinRequest)
        request = joins.request.stand_in(make)
    count = len(active) + sum(joins.entries[rank].payload for rank in joined)
    request.execute_among(transport, count, share)
    return None
