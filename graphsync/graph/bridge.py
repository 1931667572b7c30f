"""Runs a request from inside a graph, without holding an inter-op thread while it waits.

A collective is three ops. The first submits the request and waits briefly. If that was not
enough, the second waits for it; it is a dataset op, which TensorFlow runs on a thread of its own.
The third hands over the results, or raises: an error from inside a dataset would lose its type.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import threading
from typing import Any, Callable, Sequence

import numpy as np

from graphsync import errors, job, tf_compat
from graphsync.graph.state import state_of
from graphsync.tf_compat import Operation, Tensor, tf
from graphsync.transport.request import Context, Request, digest, label_call

MakeRequest = Callable[[Sequence[np.ndarray]], Request]

_tickets = itertools.count(1)
_requests: dict[int, Request] = {}
_raised: collections.deque[errors.RunError] = collections.deque(maxlen=8)
_FLAGS = (np.array(False), np.array(True))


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
    return job.current().engine.call(request)


def as_array(value: Any) -> np.ndarray:
    # NumPy's own type for bytes drops trailing zeros.
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def collective(
    kind: str,
    name: str | None,
    inputs: Sequence[Tensor],
    output_dtypes: Sequence[Any],
    make_request: MakeRequest,
) -> list[Tensor]:
    """Builds the ops, and returns the request's results. In eager mode it runs at once."""
    if tf.executing_eagerly():
        results = call_now(make_request([as_array(value.numpy()) for value in inputs]), kind, name)
        return [tf.convert_to_tensor(*pair) for pair in zip(results, output_dtypes)]
    return list(collective_op(kind, name, inputs, output_dtypes, make_request).outputs)


def collective_op(
    kind: str,
    name: str | None,
    inputs: Sequence[Tensor],
    output_dtypes: Sequence[Any],
    make_request: MakeRequest,
) -> Operation:
    check_name(name)
    member = job.current()
    key, label = state_of().new_identity(name), label_call(kind, name)
    counters = tf_compat.order_loop_iterations()
    loops, wanted = len(counters), len(output_dtypes)
    recent: collections.deque[int] = collections.deque()
    state_of().allreduce_ops += kind == "allreduce"
    in_a_crowd = (
        kind == "allreduce" and state_of().allreduce_ops > 1 and tf_compat.is_at_top_level()
    )

    def start(run: float, *values: Any) -> tuple[int, np.ndarray]:
        _thread_state.kept  # noqa: B018
        request = make_request(
            [v if type(v) is np.ndarray else as_array(v) for v in values[loops:]]
        )
        request.key = (*key(), *map(int, values[:loops])) if loops else key()
        request.label, request.run = label, float(run)
        request.in_a_crowd = in_a_crowd
        (member.engine.post if in_a_crowd else member.engine.submit)(request)
        ticket = next(_tickets)
        _requests[ticket] = request
        recent.append(ticket)
        if len(recent) > 16:  # A run that failed elsewhere never came for its result.
            oldest = recent.popleft()
            if oldest in _requests and _requests[oldest].run != request.run:
                del _requests[oldest]
        return ticket, _FLAGS[not request.done]

    def attend(ticket: int) -> np.ndarray:
        request = _requests[int(ticket)]
        member.engine.attend(request)
        return _FLAGS[not request.done]

    def finish(ticket: int) -> list[np.ndarray] | None:
        request = _requests.pop(int(ticket))
        if request.error is not None:
            raise _for_tensorflow(request.error)
        return request.result[:wanted] if wanted else None

    marker = _run_marker()
    with tf_compat.placed_on(member.cpu_device), tf.name_scope("graphsync_" + kind):
        ticket, pending = python_op(
            start, [marker, *counters, *inputs], [tf.int64, tf.bool]
        ).outputs
        if in_a_crowd:
            with tf.control_dependencies([_lull()]):
                (pending,) = python_op(attend, [ticket], [tf.bool]).outputs
        ticket.set_shape([])
        pending.set_shape([])
        ticket = tf_compat.lowered_if(pending, ticket, *_waiting_functions())
        return python_op(finish, [ticket], output_dtypes)


def python_op(
    callback: Callable[..., Any], inputs: Sequence[Tensor], dtypes: Sequence[Any]
) -> Operation:
    token = tf_compat.register_callback(tf_compat.outermost_graph(), callback)
    result = tf.raw_ops.PyFunc(input=list(inputs), token=token, Tout=list(dtypes))
    return result[0].op if dtypes else result


def original_error(error: tf.errors.OpError) -> errors.RunError | None:
    """The graphsync error that `Session.run` has reported as `error`, if it was one."""
    return next((ours for ours in reversed(list(_raised)) if str(ours) in error.message), None)


def _for_tensorflow(error: errors.RunError) -> Exception:
    """PyFunc picks its status by the exception's class, and knows only built-in ones."""
    _raised.append(error)
    message = f"graphsync.{type(error).__name__}: {error}"
    if isinstance(error, tf.errors.OutOfRangeError):
        return StopIteration(message)
    if isinstance(error, tf.errors.InvalidArgumentError):
        return ValueError(message)
    return RuntimeError(message)


def _run_marker() -> Tensor:
    """A value that all collectives of one run share. No stock op gives the step's own id."""
    if not tf_compat.can_capture_outer_tensors():
        return tf.timestamp()
    graph = tf_compat.outermost_graph()
    state = state_of(graph)
    if state.run_marker is None:
        with graph.as_default(), graph.control_dependencies(None), graph.name_scope(None):
            with tf_compat.placed_on(job.current().cpu_device):
                state.run_marker = tf.timestamp("graphsync_run")
    return state.run_marker


def _lull() -> Operation:
    """An op that tends to run once everything else that is ready has.

    TensorFlow starts independent ops in an order that differs from process to process, so among
    hundreds of allreduces half would take the slow way of waiting. Posted first and attended to
    afterwards, they find their partners at once. What follows an op that ran on a thread of its
    own goes to the back of the inter-op queue. Only speed depends on that.
    """
    built = state_of().built
    if "lull" not in built:
        marker, graph = _run_marker(), tf.get_default_graph()
        with graph.control_dependencies(None), graph.name_scope(None), graph.name_scope(
            "graphsync_lull"
        ):
            no_ticket = tf.constant(0, tf.int64)
            built["lull"] = tf.identity(
                tf_compat.lowered_if(marker > 0, no_ticket, *_waiting_functions())
            ).op
    return built["lull"]


def _wait(ticket: int) -> int:
    if ticket:
        _requests[int(ticket)].wait()
    return ticket


@functools.lru_cache(maxsize=None)
def _waiting_functions() -> tuple[Any, Any]:
    with tf.Graph().as_default():  # A function keeps the device scope that it is defined under.
        return _define_waiting_functions()


def _define_waiting_functions() -> tuple[Any, Any]:
    token = tf_compat.register_callback(_wait, _wait)
    element = {"output_types": [tf.int64], "output_shapes": [[]]}

    @tf_compat.defun(tf.int64)
    def graphsync_block(ticket: Tensor) -> Tensor:
        return tf.raw_ops.PyFunc(input=[ticket], token=token, Tout=[tf.int64])[0]

    @tf_compat.defun(tf.int64)
    def graphsync_wait(ticket: Tensor) -> Tensor:
        dataset = tf.raw_ops.MapDataset(
            input_dataset=tf.raw_ops.TensorDataset(components=[ticket], output_shapes=[[]]),
            other_arguments=[],
            f=graphsync_block,
            use_inter_op_parallelism=False,
            **element,
        )
        return tf.raw_ops.DatasetToSingleElement(dataset=dataset, **element)[0]

    @tf_compat.defun(tf.int64)
    def graphsync_ready(ticket: Tensor) -> Tensor:
        return tf.identity(ticket)

    return graphsync_wait, graphsync_ready
