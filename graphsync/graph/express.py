"""Builds an allreduce from the C ops of the express lane, with a detour through Python.

post ─► attend ─► If: wait for the engine, if the peers were late ─► collect

Only a ticket passes between them. The tensors stay with the C library.
"""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, Callable, Sequence

import numpy as np

from graphsync import job, tf_compat
from graphsync.graph import bridge, waiting
from graphsync.graph.provenance import Reduction
from graphsync.graph.state import state_of
from graphsync.tf_compat import Operation, Tensor, tf
from graphsync.transport import c_ops
from graphsync.transport.kernel import FLOATS
from graphsync.transport.lane import Detour
from graphsync.transport.request import Request, label_call

_detours: weakref.WeakValueDictionary[int, Callable[[Detour], Request]] = (
    weakref.WeakValueDictionary()
)
_failed: dict[int, Request] = {}


def is_open() -> bool:
    """For ops that are built here and now."""
    return (
        job.current().lane is not None
        and not tf.executing_eagerly()
        and tf_compat.is_at_top_level()
    )


def takes(tensors: Sequence[Tensor], op: str) -> bool:
    dtypes = [tensor.dtype.base_dtype for tensor in tensors]
    return is_open() and op in ("mean", "sum") and bool(dtypes) and set(dtypes) <= set(FLOATS)


def reduce(
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor],
    op: str,
    make_request: bridge.MakeRequest,
    reduction: Reduction | None,
    on_built: bridge.OnBuilt | None,
) -> list[Tensor]:
    """`make_request` must let its requests overwrite all their arrays."""
    bridge.check_name(name)
    member, state = job.current(), state_of()
    lane = member.lane
    assert lane is not None
    identity, label = state.new_identity(name), label_call(kind, name)

    def detour(call: Detour) -> Request:
        request = make_request(call.values)
        request.key, request.label, request.run = identity.key(), label, call.run
        member.engine.take_over(request, call.posted)
        return request

    handle = lane.open_site(
        state,
        label,
        identity,
        b"" if reduction is None else reduction.context.signature,
        ctypes.c_int64(-1) if reduction is None else reduction.updates,
        member.size if op == "mean" else 1,
    )
    _detours[handle] = state.built[handle] = detour
    if reduction is not None:
        reduction.site = handle

    in_a_crowd, marker = bridge.joins_a_crowd(kind), bridge.run_marker()
    with tf_compat.placed_on(member.cpu_device), tf.name_scope("graphsync_" + kind):
        site, dtypes = tf.constant(handle, tf.int64), [t.dtype.base_dtype for t in tensors]
        (posted,) = c_ops.call("post", [site, marker, *tensors], [tf.int64])
        # A cheap op in between makes `attend` ready after all else that waits for `post`.
        delayed = posted if on_built is None else tf.expand_dims(posted, 0)
        with tf.control_dependencies([bridge.lull()] if in_a_crowd else []):
            (late,) = c_ops.call("attend", [delayed], [tf.bool])
        late.set_shape([])
        (ticket,) = waiting.wait_if(late, posted, [], _take_detour, _raise_or_go_on)
        if on_built is not None:
            ended = tf.identity(ticket)
            on_built(bridge.Stages(posted.op, late.op, ended.op))
            ticket = tf.expand_dims(ended, 0)  # Likewise for `collect`.
        with tf.control_dependencies([posted, late]):
            results = c_ops.call("collect", [ticket], dtypes)
        with tf.control_dependencies([tf.group(results)]):
            return list(map(tf.identity, results))


def count_update(reduction: Reduction) -> Operation:
    """An op that adds one to `reduction.updates`, which must have a site."""
    return c_ops.call("count", [tf.constant(reduction.site, tf.int64)], [tf.int64])[0].op


def _take_detour(ticket: Any) -> Any:
    """Runs on a dataset's thread, where an error would lose its type. So that is raised later."""
    call, summed = Detour(int(ticket)), False
    try:
        request = _detours[call.site](call)
        if request.error is not None:
            _failed[int(ticket)] = request
            return ticket
        for value, result in zip(call.values, request.result):
            if value.size and not np.may_share_memory(value, result):
                value[...] = result
        summed = True
    finally:
        call.end(summed)
    return ticket


def _raise_or_go_on(ticket: Any) -> list[Any]:
    if int(ticket) in _failed:
        waiting.results_of(_failed.pop(int(ticket)), 0)
    return [ticket]
