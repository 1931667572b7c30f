"""Builds an allreduce from the C ops of the native path, with a fallback through Python.

post ─► attend ─► If: wait for the engine, if the peers were late ─► collect

Only a handle passes between them. The tensors stay with the C library.
"""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.engine.request import Request, label_call
from graphsync.native import kernels
from graphsync.native.loader import FLOATS
from graphsync.native.path import Fallback
from graphsync.ops.lowering import py_func, waiting
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.provenance import Reduction
from graphsync.runtime import api
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, tf

_fallbacks: weakref.WeakValueDictionary[int, Callable[[Fallback], Request]] = (
    weakref.WeakValueDictionary()
)
_failed: dict[int, Request] = {}


def is_open() -> bool:
    """For ops that are built here and now."""
    return (
        api.current().native_path is not None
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
    make_request: py_func.MakeRequest,
    reduction: Reduction | None,
    on_built: py_func.OnBuilt | None,
) -> list[Tensor]:
    """`make_request` must let its requests overwrite all their arrays."""
    py_func.check_name(name)
    job, state = api.current(), state_of()
    native_path = job.native_path
    assert native_path is not None
    identity, label = state.new_identity(name), label_call(kind, name)

    def fallback(call: Fallback) -> Request:
        request = make_request(call.values)
        request.key, request.label, request.run = identity.key(), label, call.run
        job.engine.take_over(request, call.posted)
        return request

    handle = native_path.open_record(
        state,
        label,
        identity,
        b"" if reduction is None else reduction.context.signature,
        ctypes.c_int64(-1) if reduction is None else reduction.updates,
        job.size if op == "mean" else 1,
    )
    _fallbacks[handle] = state.built[handle] = fallback
    if reduction is not None:
        reduction.site = handle

    in_a_crowd, step_id = py_func.joins_a_crowd(kind), py_func.step_id()
    with tf_compat.placed_on(job.cpu_device), tf.name_scope("graphsync_" + kind):
        site, dtypes = tf.constant(handle, tf.int64), [t.dtype.base_dtype for t in tensors]
        (posted,) = kernels.call("post", [site, step_id, *tensors], [tf.int64])
        # A cheap op in between makes `attend` ready after all else that waits for `post`.
        delayed = posted if on_built is None else tf.expand_dims(posted, 0)
        with tf.control_dependencies([py_func.lull()] if in_a_crowd else []):
            (late,) = kernels.call("attend", [delayed], [tf.bool])
        late.set_shape([])
        (handle,) = waiting.wait_if(late, posted, [], _take_fallback, _raise_or_go_on)
        if on_built is not None:
            ended = tf.identity(handle)
            on_built(py_func.Stages(posted.op, late.op, ended.op))
            handle = tf.expand_dims(ended, 0)  # Likewise for `collect`.
        with tf.control_dependencies([posted, late]):
            results = kernels.call("collect", [handle], dtypes)
        with tf.control_dependencies([tf.group(results)]):
            return list(map(tf.identity, results))


def count_update(reduction: Reduction) -> Operation:
    """An op that adds one to `reduction.updates`, which must have a site."""
    return kernels.call("count", [tf.constant(reduction.site, tf.int64)], [tf.int64])[0].op


def _take_fallback(handle: Any) -> Any:
    """Runs on a dataset's thread, where an error would lose its type. So that is raised later."""
    call, summed = Fallback(int(handle)), False
    try:
        request = _fallbacks[call.site](call)
        if request.error is not None:
            _failed[int(handle)] = request
            return handle
        for value, result in zip(call.values, request.result):
            if value.size and not np.may_share_memory(value, result):
                value[...] = result
        summed = True
    finally:
        call.end(summed)
    return handle


def _raise_or_go_on(handle: Any) -> list[Any]:
    if int(handle) in _failed:
        waiting.results_of(_failed.pop(int(handle)), 0)
    return [handle]
