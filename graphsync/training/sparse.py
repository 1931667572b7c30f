"""Reduces IndexedSlices over the workers."""

from __future__ import annotations

from typing import Callable, Sequence

from graphsync import compat
from graphsync.compat import IndexedSlices, Tensor, tf
from graphsync.native import kernels
from graphsync.ops.allgather import Allgather
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import gpu, lower, native
from graphsync.ops.lowering.gradient import with_gradient
from graphsync.runtime.group import Group
from graphsync.training.gradients import scaled


def join_rows(
    new_allgather: Callable[[], Allgather],
    slices: Sequence[IndexedSlices],
    divisor: int,
    wire_dtype: Callable[[tf.DType], tf.DType],
) -> list[IndexedSlices]:
    """Gathers all workers' rows, with their repeats, as one process would have them."""
    allgather = new_allgather()
    group, allgather.feeds_a_mean = allgather.group, divisor > 1
    with compat.placed_on(group.cpu_device):
        indices = [tf.cast(gradient.indices, tf.int64) for gradient in slices]
    values = [tf.cast(gradient.values, wire_dtype(gradient.dtype)) for gradient in slices]
    if any(gpu.takes(group, each) for each in values):  # The indices stay on the host.
        with compat.placed_on(group.cpu_device):
            indices = lower.lower(new_allgather(), indices)
        values = lower.differentiable(allgather, values)
    else:
        with compat.placed_on(group.cpu_device):
            gathered = lower.differentiable(allgather, [*indices, *values])
        indices, values = gathered[: len(slices)], gathered[len(slices) :]
    results = []
    for gradient, places, rows in zip(slices, indices, values):
        with compat.placed_on(group.cpu_device):
            places = tf.cast(places, gradient.indices.dtype)
        joined = IndexedSlices(tf.cast(rows, gradient.dtype), places, gradient.dense_shape)
        results.append(scaled(joined, divisor))
    return results


def reduce_sparse(
    allgather: Allgather,
    slices: Sequence[IndexedSlices],
    divisor: int,
    wire_dtype: Callable[[tf.DType], tf.DType],
) -> list[IndexedSlices]:
    """Sums each id's rows, before and after gathering. Only on the CPU have sums a fixed order."""
    sent, group, allgather.feeds_a_mean = [], allgather.group, divisor > 1
    for gradient in slices:
        indices, values = _sum_repeats(group, tf.cast(gradient.indices, tf.int64), gradient.values)
        sent += [indices, tf.cast(values, wire_dtype(values.dtype))]
    gathered, results = lower.differentiable(allgather, sent), []
    for gradient, indices, values in zip(slices, gathered[::2], gathered[1::2]):
        indices, values = _sum_repeats(group, indices, tf.cast(values, gradient.dtype), divisor)
        indices = tf.cast(indices, gradient.indices.dtype)
        results.append(IndexedSlices(values, indices, gradient.dense_shape))
    return results


def reduce_on_gpu(
    allgather: Allgather,
    allreduce: Allreduce,
    slices: Sequence[IndexedSlices],
    wire_dtype: Callable[[tf.DType], tf.DType],
) -> list[IndexedSlices]:
    """Reduces sparse gradients, of which only the indices go through the host.

    NCCL reduces a table of the rows that any worker has.

    A GPU sums repeated rows in no fixed order, so it may do that only before the reduction.
    """
    group, tables = allgather.group, []
    with compat.placed_on(group.cpu_device):
        own = [tf.unique(tf.cast(gradient.indices, tf.int64)) for gradient in slices]
        gathered = lower.lower(allgather, [unique for unique, _ in own])
        unions, places = [], []
        for (unique, repeats), everyones in zip(own, gathered):
            union, where = tf.unique(tf.concat([everyones, unique], 0))
            unions.append(union)
            places.append(tf.gather(where[tf.size(everyones) :], repeats))
        sizes = list(map(tf.size, unions))
    for gradient, where, size in zip(slices, places, sizes):
        with compat.placed_on(gpu.device_of(group, [gradient.values])):
            table = tf.unsorted_segment_sum(gradient.values, where, size)
            tables.append(tf.cast(table, wire_dtype(table.dtype)))
    totals = [tf.cast(t, g.dtype) for t, g in zip(lower.differentiable(allreduce, tables), slices)]
    with compat.placed_on(group.cpu_device):
        unions = [tf.cast(union, gradient.indices.dtype) for union, gradient in zip(unions, slices)]
    return list(map(IndexedSlices, totals, unions, [g.dense_shape for g in slices]))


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
