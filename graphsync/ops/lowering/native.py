"""The fast path: a collective from the C library's kernels, with a fallback to Python.

post ─► wait ─► wait for the engine, if the peers were late ─► collect

Only a handle passes between them. The tensors stay with the C library.
"""

from __future__ import annotations

import weakref
from typing import Sequence

from graphsync import compat
from graphsync.compat import Operation, Tensor, tf
from graphsync.engine.request import Request
from graphsync.native import kernels, loader
from graphsync.native.path import Fallback
from graphsync.ops.lowering import step, waiting
from graphsync.ops.lowering.collective import Collective
from graphsync.ops.lowering.identity import Op
from graphsync.ops.lowering.py_func import OnBuilt, Stages
from graphsync.runtime.group import Group

_ops: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()  # By their handles.


def is_open(group: Group) -> bool:
    """Whether ops that are built here can take the native path.

    It cannot tell the iterations of a loop apart.
    """
    if group.native_path is None or tf.executing_eagerly():
        return False
    return not compat.is_in_loop() and not compat.is_in_dataset()


def takes(collective: Collective, tensors: Sequence[Tensor]) -> bool:
    if collective.native is None or not is_open(collective.group):
        return False
    dtypes = {tensor.dtype.base_dtype for tensor in tensors}
    if collective.native.op is None:
        return all(dtype.is_numpy_compatible and dtype != tf.string for dtype in dtypes)
    return all(dtype.name in loader.TYPE_CODES for dtype in dtypes)


def build(
    collective: Collective, tensors: Sequence[Tensor], on_built: OnBuilt | None
) -> list[Tensor]:
    group, op, native = collective.group, Op(collective, tensors), collective.native
    assert group.native_path is not None and native is not None
    record = group.native_path.open_record(
        op.state, op.record, op.label, native.kind, native.op or "sum", native.divisor
    )
    _ops[record], collective.on_native_path = op, True
    after = [step.idle(group)] if step.is_one_of_many(op) else []
    step_id, dtypes = step.step_id(group), [tensor.dtype.base_dtype for tensor in tensors]
    with compat.placed_on(group.cpu_device), tf.name_scope("graphsync_" + collective.kind):
        given = [kernels.constant(record), step_id, *tensors]
        (posted,) = kernels.call("post", given, [tf.int64])
        if on_built is None and (after or tf.get_default_graph().building_function):
            with tf.control_dependencies(after):  # Fewer nodes start sooner.
                ended = waiting.loop(posted, _is_pending)
            return kernels.call("collect", [ended], dtypes)
        # A cheap op in between makes `wait` ready after all else that follows `post`.
        delayed = posted if on_built is None else tf.reshape(posted, [1])
        waited, is_pending = kernels.call("wait", [delayed], [tf.int64, tf.bool])
        ended = waiting.wait(waited, is_pending)
        if on_built is not None:
            on_built(Stages(posted.op, waited.op, ended.op))
            ended = tf.reshape(ended, [1])  # Likewise for `collect`.
        return kernels.call("collect", [ended], dtypes)


def _is_pending(handle: Tensor) -> Tensor:
    return kernels.call("wait", [handle], [tf.int64, tf.bool])[1]


def count_update(op: Op) -> Operation:
    """A node that adds one to the count of updates in the op's record."""
    return kernels.call("count", [tf.constant(op.record.handle, tf.int64)], [tf.int64])[0].op


def _fall_back(handle: int) -> None:
    """Hands the engine a call for which the native path has waited in vain."""
    call = Fallback(handle, kernels.numpy_dtype)
    op = _ops[call.record]

    def end(request: Request) -> None:
        if request.error is None:
            call.succeed(request.result)
        else:
            call.fail(*waiting.status_of(request.error), op.group.engine.failure is not None)

    request = op.fill_in(op.collective.request(call.values), call.step_id)
    request.before_done, request.waits_inline = end, False
    op.fallbacks.keep(request, handle)
    op.group.engine.post(request, call.posted)
    op.group.engine.attend(request)


waiting.fallbacks.append(_fall_back)
