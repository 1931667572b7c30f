"""Runs a request from inside a graph.

A PyFunc submits the request, waits briefly, and returns the results. If that was not enough it
returns a handle and blanks, and the ops of waiting.py take over.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from graphsync.engine.request import Context, Request, digest, label_call
from graphsync.ops.lowering import waiting
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, tf

MakeRequest = Callable[[Sequence[np.ndarray]], Request]


class Stages(NamedTuple):
    """How far a collective has come."""

    posted: Operation | None  # Only in the native path is that an op of its own.
    attended: Operation  # It has ended, unless the peers were late.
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


def check_name(name: Any) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")


def call_now(request: Request, kind: str, name: str | None = None) -> Any:
    check_name(name)
    request.label = label_call(kind, name)
    if name is not None:
        signature, terms = request.context
        request.context = Context(digest((name, signature)), [("name", repr(name)), *terms])
    return api.current().engine.call(request)


def as_array(value: Any) -> np.ndarray:
    # NumPy's own type for bytes drops trailing zeros.
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def collective(
    kind: str,
    name: str | None,
    inputs: Sequence[Tensor],
    output_dtypes: Sequence[Any],
    make_request: MakeRequest,
    on_built: OnBuilt | None = None,
) -> list[Tensor]:
    """Builds the ops, and returns the request's results. In eager mode it runs at once."""
    if tf.executing_eagerly():
        results = call_now(make_request([as_array(value.numpy()) for value in inputs]), kind, name)
        return [tf.convert_to_tensor(*pair) for pair in zip(results, output_dtypes)]
    handle, *results = _build(kind, name, inputs, output_dtypes, make_request)
    with tf_compat.placed_on(api.current().cpu_device):
        if on_built is not None:
            # The If itself would count as done as soon as it had chosen a branch.
            on_built(Stages(None, handle.op.inputs[1].op, tf.identity(handle).op))
        return list(map(tf.stop_gradient, results))  # Gradients must not find a way into the If.


def collective_op(
    kind: str, name: str | None, inputs: Sequence[Tensor], make_request: MakeRequest
) -> Operation:
    """For a request that has no results."""
    handle = _build(kind, name, inputs, [], make_request)[0]
    with tf_compat.placed_on(handle.device):
        return tf.identity(handle).op


def _build(
    kind: str,
    name: str | None,
    inputs: Sequence[Tensor],
    output_dtypes: Sequence[Any],
    make_request: MakeRequest,
) -> list[Tensor]:
    check_name(name)
    job, state = api.current(), state_of()
    key, label = state.new_identity(name).key, label_call(kind, name)
    counters = tf_compat.order_loop_iterations()
    loops, outputs = len(counters), len(output_dtypes)
    in_a_crowd = joins_a_crowd(kind)
    cloakroom = waiting.Cloakroom(outputs)
    blanks = [np.empty(0, dtype.as_numpy_dtype) for dtype in output_dtypes]

    def post(run: float, values: Sequence[Any]) -> Request:
        _thread_state.kept  # noqa: B018
        request = make_request(
            [v if type(v) is np.ndarray else as_array(v) for v in values[loops:]]
        )
        request.key = (*key(), *map(int, values[:loops])) if loops else key()
        request.label, request.run, request.in_a_crowd = label, float(run), in_a_crowd
        job.engine.post(request)
        return request

    def attend(request: Request) -> list[Any]:
        job.engine.attend(request)
        if request.done:
            return [_NO_HANDLE, *waiting.results_of(request, outputs)]
        return [cloakroom.keep(request), *blanks]

    given, answer = [step_id(), *counters, *inputs], [tf.int64, *output_dtypes]
    with tf_compat.placed_on(job.cpu_device), tf.name_scope("graphsync_" + kind):
        if in_a_crowd:
            posted = python_op(lambda run, *v: cloakroom.keep(post(run, v)), given, [tf.int64])
            with tf.control_dependencies([lull()]):
                op = python_op(lambda handle: attend(waiting.take(handle)), posted.outputs, answer)
        else:
            op = python_op(lambda run, *values: attend(post(run, values)), given, answer)
        handle, *results = op.outputs
        handle.set_shape([])
        return waiting.wait_if(handle > 0, handle, results)


def python_op(
    callback: Callable[..., Any], inputs: Sequence[Tensor], dtypes: Sequence[Any]
) -> Operation:
    token = tf_compat.register_callback(tf_compat.outermost_graph(), callback)
    result = tf.raw_ops.PyFunc(input=list(inputs), token=token, Tout=list(dtypes))
    return result[0].op if dtypes else result


def step_id() -> Tensor:
    """A value that all collectives of one run share. No stock op gives the step's own id."""
    if not tf_compat.can_capture_outer_tensors():
        return tf.timestamp()
    graph = tf_compat.outermost_graph()
    state = state_of(graph)
    if state.step_id is None:
        with graph.as_default(), graph.control_dependencies(None), graph.name_scope(None):
            with tf_compat.placed_on(api.current().cpu_device):
                state.step_id = tf.timestamp("graphsync_run")
    return state.step_id


def joins_a_crowd(kind: str) -> bool:
    """Counts a new collective in, and says whether it should wait for the lull."""
    state = state_of()
    state.allreduce_ops += kind == "allreduce"
    return kind == "allreduce" and state.allreduce_ops > 1 and tf_compat.is_at_top_level()


def lull() -> Operation:
    """An op that tends to run once everything else that is ready has.

    TensorFlow starts independent ops in an order that differs from process to process, so among
    hundreds of allreduces half would take the slow way of waiting. Posted first and attended to
    afterwards, they find their partners at once. What follows an op that ran on a thread of its
    own goes to the back of the inter-op queue. Only speed depends on that.
    """
    built = state_of().built
    if "lull" not in built:
        first, graph = step_id(), tf.get_default_graph()
        with graph.control_dependencies(None), graph.name_scope(None), graph.name_scope(
            "graphsync_lull"
        ):
            (done,) = waiting.wait_if(first > 0, tf.constant(_NO_HANDLE), [])
            built["lull"] = tf.identity(done).op
    return built["lull"]
