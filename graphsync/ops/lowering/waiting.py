"""Waiting for a request inside a graph, without holding an inter-op thread or one for each op.

An op that is late goes round a loop. In it a dataset op, which TensorFlow runs on a thread of its
own, sleeps until some waiting request has ended. A mutex lets one op at a time do that. An error
is raised only after the loop: from inside, it would race with those of the ops that it cancels.

The loop takes a handle, which is positive while its request is pending and negated afterwards.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import time
from typing import Any, Callable, ContextManager, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine.request import Request
from graphsync.util import errors

_SLEEP_SECS = 0.25  # A run that has been cancelled is noticed after this long.
_MAKE_WAY_SECS = 2  # An op that has not come for its request by then is in such a run.
_FIRST_HANDLE = 1 << 48  # The native path's are smaller.
_EXCEPTIONS = {
    tf.errors.OUT_OF_RANGE: StopIteration,
    tf.errors.INVALID_ARGUMENT: ValueError,
    tf.errors.UNKNOWN: RuntimeError,
}
_ELEMENT = {"output_types": [tf.int64], "output_shapes": [[]]}

_handles = itertools.count(_FIRST_HANDLE)
_pending: dict[int, tuple[Request, int]] = {}
_ended: dict[int, float] = {}  # When, for those whose ops are still in the loop.
_changed = threading.Condition()
_raised: collections.deque[errors.RunError] = collections.deque(maxlen=8)
# The native path puts here what makes and keeps a request for one of its own handles.
fallbacks: list[Callable[[int], None]] = []


class Pending:
    """Keeps the requests of one op under handles, which a graph can pass along."""

    def __init__(self, outputs: int) -> None:
        self._outputs = outputs
        self._recent: collections.deque[int] = collections.deque()

    def keep(self, request: Request, handle: int | None = None) -> int:
        handle = handle or next(_handles)
        _pending[handle] = request, self._outputs
        self._recent.append(handle)
        if len(self._recent) > 16:  # A run that failed elsewhere never came for its result.
            oldest = self._recent.popleft()
            if oldest in _pending and _pending[oldest][0].step_id != request.step_id:
                del _pending[oldest]
                _ended.pop(oldest, None)
        return handle


def request_of(handle: int) -> Request:
    return _pending[int(handle)][0]


def look(handle: int) -> np.int64:
    """The handle, negated if its request has ended."""
    request = request_of(handle)
    if not request.done:
        return np.int64(handle)
    if request.after_done is not Request.after_done:
        with _changed:
            request.after_done = Request.after_done
            _ended.pop(int(handle), None)
    if handle < _FIRST_HANDLE:
        del _pending[int(handle)]  # The C library has the results.
    return np.int64(-handle)


def status_of(error: errors.RunError) -> tuple[int, str]:
    """TensorFlow's code and message. The codes are those that a PyFunc can give."""
    _raised.append(error)
    code = error.code if error.code in _EXCEPTIONS else tf.errors.UNKNOWN
    return code, f"graphsync.{type(error).__name__}: {error}"


def raise_in_graph(error: errors.RunError) -> None:
    """Raises from a PyFunc, which picks its status by class and knows only built-in ones."""
    code, message = status_of(error)
    raise _EXCEPTIONS[code](message)


def original_error(error: tf.errors.OpError) -> errors.RunError | None:
    """The graphsync error that `Session.run` has reported as `error`, if it was one."""
    return next((ours for ours in reversed(list(_raised)) if str(ours) in error.message), None)


def wait(handle: Tensor, is_pending: Tensor) -> Tensor:
    """The negated handle, once its request has ended."""
    if tf.get_default_graph().building_function:
        return loop(handle, _is_positive)  # No Switch may stand in there.
    # Even a loop that never runs takes 30 microseconds, and sends what follows to another thread.
    with in_process_of(handle):
        ended, pending = tf.raw_ops.Switch(data=handle, pred=is_pending)
        return tf.raw_ops.Merge(inputs=[ended, loop(pending, _is_positive)])[0]


def in_process_of(tensor: Tensor) -> ContextManager[None]:
    """Keeps the ops that are built inside in the process that makes the tensor.

    On a server, old releases give a device with no task to the first task, but for a PyFunc.
    An op cannot name its task if it is built before the shared variable that starts the servers.
    """
    graph = tf.get_default_graph()
    if compat.VERSION >= (2, 4) or graph.building_function or "/task:" in tensor.device:
        return contextlib.nullcontext()
    return graph.colocate_with(tensor.op)


def loop(handle: Tensor, is_pending: Callable[[Tensor], Tensor]) -> Tensor:
    """Builds the loop that waits for as long as the handle `is_pending`."""
    is_eager = compat.is_eager_outside()  # It hears only of functions that are defined in it.
    functions = _condition(is_pending, is_eager), _body(is_eager)
    with in_process_of(handle):
        return compat.functional_while(handle, *functions)


def _is_positive(handle: Tensor) -> Tensor:
    return handle > 0


def results(handle: Tensor, dtypes: Sequence[tf.DType]) -> list[Tensor]:
    """The results behind a handle from `wait`, or a zero if it has none. They raise its error."""
    return tf.raw_ops.PyFunc(input=[handle], token=_token(_hand_over), Tout=[*dtypes] or [tf.int64])


def on_another_thread(function: compat.Function) -> Callable[[Sequence[Tensor]], Tensor]:
    """What builds a call, inside a dataset, of a function from scalars to an int64."""

    def mapped(values: Sequence[Tensor]) -> Tensor:
        return tf.raw_ops.MapDataset(
            input_dataset=_dataset_of(values),
            other_arguments=[],
            f=function,
            use_inter_op_parallelism=False,
            **_ELEMENT,
        )

    if compat.VERSION >= (2, 4):
        return lambda values: _element_of(mapped(values))
    # Here the op's thread releases the function only after the op has ended, and crashes if the
    # Session is freed meanwhile. A second turn on that thread, with no function, waits for that.

    def graphsync_has_turns(turns: Tensor, dataset: Tensor, result: Tensor) -> Tensor:
        return turns > 0

    def graphsync_turn(
        turns: Tensor, dataset: Tensor, result: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = _element_of(dataset)
        return turns - 1, _dataset_of([result]), result

    graphsync_turn.__name__ += function.name  # Loops with one body would share one thread.
    condition, body = (
        compat.define(each, tf.int64, tf.variant, tf.int64)
        for each in (graphsync_has_turns, graphsync_turn)
    )

    def in_two_turns(values: Sequence[Tensor]) -> Tensor:
        given = [tf.constant(2, tf.int64), mapped(values), tf.constant(0, tf.int64)]
        return tf.raw_ops.While(input=given, cond=condition, body=body, output_shapes=[[]] * 3)[2]

    return in_two_turns


def _dataset_of(values: Sequence[Tensor]) -> Tensor:
    return tf.raw_ops.TensorDataset(components=values, output_shapes=[[]] * len(values))


def _element_of(dataset: Tensor) -> Tensor:
    return tf.raw_ops.DatasetToSingleElement(dataset=dataset, **_ELEMENT)[0]


def _enter(handle: int) -> int:
    if int(handle) not in _pending:
        fallbacks[0](int(handle))
    request = request_of(handle)

    def wake() -> None:
        with _changed:
            if request.after_done is not Request.after_done:
                _ended.setdefault(int(handle), time.monotonic())
                _changed.notify_all()

    request.after_done = wake
    if request.done:
        wake()
    return handle


def _sleep(handle: int) -> int:
    """Sleeps until some request has ended. The peers may need what follows another op's."""
    request = request_of(handle)
    with _changed:
        latest = max(_ended.values(), default=-_MAKE_WAY_SECS)
        if not request.done and time.monotonic() - latest > _MAKE_WAY_SECS:
            _changed.wait(_SLEEP_SECS)
    return handle


def _hand_over(handle: int) -> Sequence[Any]:
    request, outputs = _pending.pop(-int(handle))
    if request.error is not None:
        raise_in_graph(request.error)
    return request.result[:outputs] if outputs else [np.int64(0)]


@functools.lru_cache(maxsize=None)
def _token(callback: Callable[[int], object]) -> str:
    return compat.register_callback(callback, callback)


@functools.lru_cache(maxsize=None)
def _condition(is_pending: Callable[[Tensor], Tensor], is_eager: bool) -> compat.Function:
    def graphsync_is_pending(handle: Tensor) -> Tensor:
        return is_pending(handle)

    return compat.define(graphsync_is_pending, tf.int64)


@functools.lru_cache(maxsize=None)
def _body(is_eager: bool) -> compat.Function:
    """The one body of all loops.

    Eager mode marks a function, and a graph refuses an unmarked twin.
    """

    def through(callback: Callable[[int], object], handle: Tensor) -> Tensor:
        return tf.raw_ops.PyFunc(input=[handle], token=_token(callback), Tout=[tf.int64])[0]

    def graphsync_sleep(handle: Tensor) -> Tensor:
        return through(_sleep, handle)

    def graphsync_wait(handle: Tensor) -> Tensor:
        handle = through(_enter, handle)
        with tf.control_dependencies([handle]):
            lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="graphsync_wait"))
        with tf.control_dependencies([lock]):
            handle = sleep([handle])
        with tf.control_dependencies([handle]):
            unlock = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([unlock]):
            return through(look, handle)

    sleep = on_another_thread(compat.define(graphsync_sleep, tf.int64))
    return compat.define(graphsync_wait, tf.int64)
