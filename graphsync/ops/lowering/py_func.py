"""The portable path: a PyFunc submits the request, waits briefly, and returns the results.

If that was not enough it returns a handle and blanks, and the nodes of waiting.py take over.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from graphsync.engine.request import Request
from graphsync.ops.lowering import step, waiting
from graphsync.ops.lowering.identity import Op
from graphsync.ops.lowering.operands import as_array
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, tf


class Stages(NamedTuple):
    """How far a collective has come."""

    posted: Operation | None  # Only on the native path is that a node of its own.
    waited: Operation  # It has ended, unless the peers were late.
    ended: Operation


OnBuilt = Callable[[Stages], None]

_NO_HANDLE = np.array(0, np.int64)


class _ThreadState(threading.local):
    """Reading `kept` keeps Python's state for this TensorFlow thread from one PyFunc to the next.

    Otherwise it is built and torn down at every call, which maps and unmaps memory and takes
    longer than a small collective.
    """

    kept = True

    def __init__(self) -> None:
        ctypes.pythonapi.PyGILState_Ensure()


_thread_state = _ThreadState()


def build(
    op: Op,
    inputs: Sequence[Tensor],
    dtypes: Sequence[tf.DType],
    make_request: Callable[[Sequence[np.ndarray]], Request],
    on_built: OnBuilt | None = None,
) -> list[Tensor]:
    """The request's results. With no `dtypes`, one integer that is there once it has ended."""
    group, counters = op.group, tf_compat.order_loop_iterations()
    loops, is_one_of_many = len(counters), step.is_one_of_many(op)
    pending = waiting.Pending(len(dtypes))
    blanks = [np.empty(0, dtype.as_numpy_dtype) for dtype in dtypes]

    def post(step_id: float, *values: Any) -> Request:
        _thread_state.kept  # noqa: B018
        op.count_post()
        request = make_request(
            [v if type(v) is np.ndarray else as_array(v) for v in values[loops:]]
        )
        request.is_one_of_many = is_one_of_many
        group.engine.post(op.fill_in(request, float(step_id), [int(i) for i in values[:loops]]))
        return request

    def wait(request: Request) -> list[Any]:
        group.engine.attend(request)
        if request.done:
            return [_NO_HANDLE, *waiting.results_of(request, len(dtypes))]
        return [pending.keep(request), *blanks]

    given, answer = [step.step_id(group), *counters, *inputs], [tf.int64, *dtypes]
    with tf_compat.placed_on(group.cpu_device), tf.name_scope("graphsync_" + op.collective.kind):
        if is_one_of_many:
            posted = tf_compat.python_op(lambda *v: pending.keep(post(*v)), given, [tf.int64])
            with tf.control_dependencies([step.idle(group)]):
                node = tf_compat.python_op(lambda h: wait(waiting.take(h)), posted.outputs, answer)
        else:
            node = tf_compat.python_op(lambda *values: wait(post(*values)), given, answer)
        handle, *results = node.outputs
        handle.set_shape([])
        handle, *results = waiting.wait_if(handle > 0, handle, results)
        if on_built is not None:
            # The If itself would count as done as soon as it had chosen a branch.
            on_built(Stages(None, node, tf.identity(handle).op))
        # Gradients must not find a way into the If.
        return list(map(tf.stop_gradient, results)) or [tf.identity(handle)]
