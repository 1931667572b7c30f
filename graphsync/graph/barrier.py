"""barrier."""

from __future__ import annotations

from graphsync.graph import bridge
from graphsync.options import check_seconds
from graphsync.tf_compat import Operation
from graphsync.transport.exchange import Exchange

_TERMS = [("operation", "barrier")]


def barrier(name: str | None = None, *, timeout_secs: float | None = None) -> None:
    """Returns once every worker has called it.

    Args:
        name: Appears in messages, and must be the same on all workers.
        timeout_secs: Replaces the job's limit. Running out of time fails the job.
    """
    check_seconds("timeout_secs", timeout_secs)
    request = Exchange(_TERMS)
    request.timeout_secs = timeout_secs
    bridge.call_now(request, "barrier", name)


def barrier_op(kind: str) -> Operation:
    """An op that ends once every worker's control dependencies on it have run."""
    return bridge.collective_op(kind, None, [], lambda _: Exchange(_TERMS))
