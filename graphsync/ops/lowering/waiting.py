"""Waiting for a request inside a graph, without holding an inter-op thread.

The wait is a dataset op, which TensorFlow runs on a thread of its own. A plain PyFunc after it
hands over the results, or raises: an error from inside a dataset would lose its type.
"""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from typing import Any, Callable, Sequence

from graphsync.engine.request import Request
from graphsync.util import errors, tf_compat
from graphsync.util.tf_compat import Tensor, tf

# A Defun is defined at its first use, and two threads that do so at once can crash TensorFlow.
_defining = threading.Lock()
_handles = itertools.count(1)
_pending: dict[int, tuple[Request, int]] = {}
_raised: collections.deque[errors.RunError] = collections.deque(maxlen=8)


class Pending:
    """Keeps the requests of one op under positive handles, which a graph can pass along."""

    def __init__(self, outputs: int) -> None:
        self._outputs = outputs
        self._recent: collections.deque[int] = collections.deque()

    def keep(self, request: Request) -> int:
        handle = next(_handles)
        _pending[handle] = request, self._outputs
        self._recent.append(handle)
        if len(self._recent) > 16:  # A run that failed elsewhere never came for its result.
            oldest = self._recent.popleft()
            if oldest in _pending and _pending[oldest][0].step_id != request.step_id:
                del _pending[oldest]
        return handle


def take(handle: int) -> Request:
    return _pending.pop(int(handle))[0]


def results_of(request: Request, outputs: int) -> Sequence[Any]:
    """For a PyFunc, which picks its status by an exception's class and knows only built-in ones."""
    error = request.error
    if error is None:
        return request.result[:outputs] if outputs else ()
    _raised.append(error)
    message = f"graphsync.{type(error).__name__}: {error}"
    if isinstance(error, tf.errors.OutOfRangeError):
        raise StopIteration(message)
    if isinstance(error, tf.errors.InvalidArgumentError):
        raise ValueError(message)
    raise RuntimeError(message)


def original_error(error: tf.errors.OpError) -> errors.RunError | None:
    """The graphsync error that `Session.run` has reported as `error`, if it was one."""
    return next((ours for ours in reversed(list(_raised)) if str(ours) in error.message), None)


def _block(handle: int) -> int:
    if handle:
        _pending[int(handle)][0].wait()
    return handle


def _hand_over(handle: int) -> Sequence[Any]:
    if handle <= 0:
        return [-handle]
    return [handle, *results_of(*_pending.pop(int(handle)))]


def wait_if(
    condition: Tensor,
    handle: Tensor,
    results: Sequence[Tensor],
    block: Callable[[int], int] = _block,
) -> list[Tensor]:
    """The handle and its request's results, once there; or without `condition`, what was given.

    `block` may take any time. It returns the handle of a pending request; or, if there is nothing
    to hand over, its argument negated.
    """
    dtypes = tuple(result.dtype for result in results)
    with _defining:
        functions = _functions(dtypes, block, tf_compat.is_eager_outside())
        return tf_compat.lowered_if(condition, [handle, *results], *functions)


@functools.lru_cache(maxsize=None)
def _token(callback: Any) -> str:
    return tf_compat.register_callback(callback, callback)


@functools.lru_cache(maxsize=None)
def _functions(dtypes: tuple[tf.DType, ...], block: Any, is_eager: bool) -> tuple[Any, Any]:
    """Eager mode needs functions of its own, as it hears only of those that are defined in it."""
    element = {"output_types": [tf.int64], "output_shapes": [[]]}
    with tf.Graph().as_default():  # A function keeps the device scope that it is defined under.

        @tf_compat.defun(tf.int64)
        def graphsync_block(handle: Tensor) -> Tensor:
            return tf.raw_ops.PyFunc(input=[handle], token=_token(block), Tout=[tf.int64])[0]

        @tf_compat.defun(tf.int64, *dtypes)
        def graphsync_wait(handle: Tensor, *_: Tensor) -> list[Tensor]:
            dataset = tf.raw_ops.MapDataset(
                input_dataset=tf.raw_ops.TensorDataset(components=[handle], output_shapes=[[]]),
                other_arguments=[],
                f=graphsync_block,
                use_inter_op_parallelism=False,
                **element,
            )
            done = tf.raw_ops.DatasetToSingleElement(dataset=dataset, **element)
            return tf.raw_ops.PyFunc(input=done, token=_token(_hand_over), Tout=[tf.int64, *dtypes])

        @tf_compat.defun(tf.int64, *dtypes)
        def graphsync_ready(handle: Tensor, *results: Tensor) -> list[Tensor]:
            return [handle, *results]

    return graphsync_wait, graphsync_ready
