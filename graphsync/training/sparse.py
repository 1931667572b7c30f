"""Reduces IndexedSlices over the workers, sending each row that a worker has touched once."""

from __future__ import annotations

from typing import Callable, Sequence

from graphsync.ops.allgather import Allgather
from graphsync.ops.lowering import lower
from graphsync.util.tf_compat import Tensor, tf


def _sum_repeats(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    unique, places = tf.unique(indices)
    wide = tf.cast(values, tf.float32) if values.dtype.size == 2 else values
    return unique, tf.cast(tf.unsorted_segment_sum(wide, places, tf.size(unique)), values.dtype)


def reduce_sparse(
    allgather: Allgather,
    slices: Sequence[tf.IndexedSlices],
    divisor: int,
    wire_dtype: Callable[[tf.DType], tf.DType],
) -> list[tf.IndexedSlices]:
    """Build it on the CPU, where the order of a segment sum is fixed."""
    sent = []
    for gradient in slices:
        indices, values = _sum_repeats(tf.cast(gradient.indices, tf.int64), gradient.values)
        sent += [indices, tf.cast(values, wire_dtype(values.dtype))]
    gathered, results = lower.differentiable(allgather, sent), []
    for gradient, indices, values in zip(slices, gathered[::2], gathered[1::2]):
        values = tf.cast(values, gradient.dtype)
        # Summed again, so that a norm of the values is the gradient's, whatever the job's size.
        indices, values = _sum_repeats(indices, values / divisor if divisor > 1 else values)
        indices = tf.cast(indices, gradient.indices.dtype)
        results.append(tf.IndexedSlices(values, indices, gradient.dense_shape))
    return results
