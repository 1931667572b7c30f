"""The fast path: an allreduce from the C library's kernels, with a fallback to Python.

post ─► wait ─► If: wait for the engine, if the peers were late ─► collect

Only a handle passes between them. The tensors stay with the C library.
"""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import numpy as np

from graphsync.native import kernels, loader
from graphsync.native.path import Fallback
from graphsync.ops.lowering import step, waiting
from graphsync.ops.lowering.collective import Collective
from graphsync.ops.lowering.identity import Op
from graphsync.ops.lowering.py_func import OnBuilt, Stages
from graphsync.runtime.group import Group
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, tf

_ops: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()  # By their handles.


def is_open(group: Group) -> bool:
    """For ops that are built here and now."""
    is_graph = not tf.executing_eagerly()
    return group.native_path is not None and is_graph and tf_compat.is_at_top_level()


def takes(collective: Collective, tensors: Sequence[Tensor]) -> bool:
    are_floats = all(tensor.dtype.base_dtype.name in loader.TYPE_CODES for tensor in tensors)
    return collective.native_divisor is not None and are_floats and is_open(collective.group)


def build(
    collective: Collective, tensors: Sequence[Tensor], on_built: OnBuilt | None
) -> list[Tensor]:
    group, op = collective.group, Op(collective, tensors)
    assert group.native_path is not None and collective.native_divisor is not None
    record = group.native_path.open_record(op.state, op.record, op.label, collective.native_divisor)
    _ops[record], collective.on_native_path = op, True
    after = [step.idle(group)] if step.is_one_of_many(op) else []
    step_id, dtypes = step.step_id(group), [tensor.dtype.base_dtype for tensor in tensors]
    with tf_compat.placed_on(group.cpu_device), tf.name_scope("graphsync_" + collective.kind):
        (posted,) = kernels.call(
            "post", [tf.constant(record, tf.int64), step_id, *tensors], [tf.int64]
        )
        # A cheap op in between makes `wait` ready after all else that follows `post`.
        delayed = posted if on_built is None else tf.expand_dims(posted, 0)
        with tf.control_dependencies(after):
            (late,) = kernels.call("wait", [delayed], [tf.bool])
        late.set_shape([])
        (handle,) = waiting.wait_if(late, posted, [], _fall_back)
        if on_built is not None:
            ended = tf.identity(handle)
            on_built(Stages(posted.op, late.op, ended.op))
            handle = tf.expand_dims(ended, 0)  # Likewise for `collect`.
        with tf.control_dependencies([posted, late]):
            results = kernels.call("collect", [handle], dtypes)
        with tf.control_dependencies([tf.group(results)]):
            return list(map(tf.stop_gradient, results))


def count_update(op: Op) -> Operation:
    """A node that adds one to the count of updates in the op's record."""
    return kernels.call("count", [tf.constant(op.record.handle, tf.int64)], [tf.int64])[0].op


def _fall_back(handle: Any) -> Any:
    """Runs on a dataset's thread. A request that fails is left for the next node to raise."""
    call, summed = Fallback(int(handle), kernels.DTYPES), False
    try:
        op = _ops[call.record]
        request = op.fill_in(op.collective.request(call.values), call.step_id)
        op.group.engine.complete(request, call.posted)
        if request.error is not None:
            return np.int64(waiting.Pending(0).keep(request))
        for value, result in zip(call.values, request.result):
            if value.size and not np.may_share_memory(value, result):
                value[...] = result
        summed = True
    finally:
        call.end(summed)
    return -handle
