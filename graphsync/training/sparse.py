"""Reduces IndexedSlices over the workers, sending each row that a worker has touched once."""

from __future__ import annotations

from typing import Callable, Sequence

from graphsync.compat import Tensor, tf
from graphsync.native import kernels
from graphsync.ops.allgather import Allgather
from graphsync.ops.lowering import lower, native
from graphsync.ops.lowering.gradient import with_gradient
from graphsync.runtime.group import Group


def reduce_sparse(
    allgather: Allgather,
    slices: Sequence[tf.IndexedSlices],
    divisor: int,
    wire_dtype: Callable[[tf.DType], tf.DType],
) -> list[tf.IndexedSlices]:
    """Build it on the CPU, where the order of a segment sum is fixed."""
    sent, group, allgather.feeds_a_mean = [], allgather.group, divisor > 1
    for gradient in slices:
        indices, values = _sum_repeats(group, tf.cast(gradient.indices, tf.int64), gradient.values)
        sent += [indices, tf.cast(values, wire_dtype(values.dtype))]
    gathered, results = lower.differentiable(allgather, sent), []
    for gradient, indices, values in zip(slices, gathered[::2], gathered[1::2]):
        # Summed again, so that a norm of the values is the gradient's, whatever the job's size.
        indices, values = _sum_repeats(group, indices, tf.cast(values, gradient.dtype), divisor)
        indices = tf.cast(indices, gradient.indices.dtype)
        results.append(tf.IndexedSlices(values, indices, gradient.dense_shape))
    return results


def _sum_repeats(
    group: Group, indices: Tensor, values: Tensor, divisor: int = 1
) -> tuple[Tensor, Tensor]:
    dtype = values.dtype.base_dtype
    if dtype not in (tf.float32, tf.float64) or not native.is_open(group):
        unique, places = tf.unique(indices)
        wide = tf.cast(values, tf.float32) if dtype.size == 2 else values
        sums = tf.unsorted_segment_sum(wide, places, tf.size(unique))
        return unique, tf.cast(sums / divisor if divisor > 1 else sums, dtype)
    given = [tf.constant(divisor, tf.int64), indices, values]
    unique, sums, places = kernels.call("sum_rows", given, [tf.int64, dtype, tf.int32])
    unique.set_shape([None])
    sums.set_shape(tf.TensorShape([None]).concatenate(values.shape[1:]))
    (sums,) = with_gradient([values], [sums], lambda _, g: [tf.gather(g[0], places) / divisor])
    return unique, sums
