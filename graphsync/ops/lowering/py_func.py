"""The portable path, which runs a collective through PyFuncs and the engine.

submit, and wait briefly ─► wait, if that was not enough ─► hand over the results
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Operation, Tensor, tf
from graphsync.engine.request import Request
from graphsync.ops.lowering import step, waiting
from graphsync.ops.lowering.identity import Op
from graphsync.ops.lowering.operands import as_array


class Stages(NamedTuple):
    """How far a collective has come."""

    posted: Operation | None  # Only on the native path is that a node of its own.
    waited: Operation  # It has ended, unless the peers were late.
    ended: Operation


OnBuilt = Callable[[Stages], None]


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
    """Builds the nodes, and returns the results.

    With no `dtypes`, an integer that marks the end.
    """
    group, counters = op.group, compat.order_loop_iterations()
    loops, is_one_of_many = len(counters), step.is_one_of_many(op)
    pending = waiting.Pending(len(dtypes))

    def post(step_id: float, *values: Any) -> int:
        _thread_state.kept  # noqa: B018
        op.count_post(float(step_id))
        request = make_request(
            [v if type(v) is np.ndarray else as_array(v) for v in values[loops:]]
        )
        request.is_one_of_many = is_one_of_many
        group.engine.post(op.fill_in(request, float(step_id), [int(i) for i in values[:loops]]))
        return pending.keep(request)

    def attend(handle: int) -> tuple[np.int64, np.bool_]:
        group.engine.attend(waiting.request_of(handle))
        signed = waiting.look(handle)
        return signed, signed > 0

    given, answer = [step.step_id(group), *counters, *inputs], [tf.int64, tf.bool]
    with compat.placed_on(group.cpu_device), tf.name_scope("graphsync_" + op.collective.kind):
        if is_one_of_many:
            posted = compat.python_op(lambda *values: np.int64(post(*values)), given, [tf.int64])
            with tf.control_dependencies([step.idle(group)]):
                node = compat.python_op(attend, posted.outputs, answer)
        else:
            node = compat.python_op(lambda *values: attend(post(*values)), given, answer)
        ended = waiting.wait(*node.outputs)
        if on_built is not None:
            on_built(Stages(None, node, ended.op))
        return waiting.results(ended, dtypes)
