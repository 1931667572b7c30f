"""barrier."""

from __future__ import annotations

from graphsync.engine.exchange import Exchange
from graphsync.ops.allreduce import reduce_tensors
from graphsync.ops.lowering import native, py_func
from graphsync.runtime import api
from graphsync.runtime.options import check_seconds
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, tf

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
    py_func.call_now(request, "barrier", name)


def barrier_op(kind: str) -> Operation:
    """An op that ends once every worker's control dependencies on it have run."""
    if native.is_open():
        with tf_compat.placed_on(api.current().cpu_device):
            return reduce_tensors(kind, None, [tf.constant([], tf.float32)], "sum")[0].op
    return py_func.collective_op(kind, None, [], lambda _: Exchange(_TERMS))
