"""Reduces this worker's gradients over the workers."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import IndexedSlices, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.allgather import Allgather
from graphsync.ops.allreduce import Allreduce, check_dtype
from graphsync.ops.lowering import gpu, lower
from graphsync.ops.lowering.gradient import with_gradient
from graphsync.runtime.group import Group
from graphsync.training import buckets, sparse, weights
from graphsync.training.gradients import Gradient
from graphsync.training.options import Options


def reduce(
    group: Group,
    gradients: Sequence[Gradient],
    owners: Sequence[Variable],
    options: Options,
    reduction: provenance.Reduction,
) -> list[Gradient]:
    # Every bucket carries the whole list, so that none is applied if the workers' lists differ.
    context = variables.manifest(owners, [_describe(gradient) for gradient in gradients])

    def new(collective: Any, *args: Any) -> Any:
        result = collective(group, *args, options.name, "gradients")
        result.context, result.reduction = context, reduction
        return result

    rows = {i: g for i, g in enumerate(gradients) if isinstance(g, IndexedSlices)}
    dense = {
        i: g for i, g in enumerate(gradients) if g is not None and not isinstance(g, IndexedSlices)
    }
    sent = []
    for gradient in dense.values():
        with compat.placed_on(device_of(group, gradient)):
            sent.append(tf.cast(gradient, options.wire_dtype(gradient.dtype)))
    reduced = buckets.reduce_dense(group, sent, lambda: new(Allreduce, options.op))
    reduced = [tf.cast(r, given.dtype.base_dtype) for r, given in zip(reduced, dense.values())]
    backward = Allreduce(group, options.op, options.name).gradient
    reduced = with_gradient(list(dense.values()), reduced, backward, apart=True)
    results: dict[int, Gradient] = dict(zip(dense, reduced))
    divisor = group.size() if options.op == "mean" else 1
    if rows and not options.sums_repeats:
        given = list(rows.values())
        joined = sparse.join_rows(lambda: new(Allgather), given, divisor, options.wire_dtype)
        results.update(zip(rows, joined))
        rows = {}
    on_gpu = {i: rows.pop(i) for i in list(rows) if gpu.takes(group, rows[i].values)}
    if on_gpu:
        collectives = new(Allgather), new(Allreduce, options.op)
        tables = sparse.reduce_on_gpu(*collectives, list(on_gpu.values()), options.wire_dtype)
        results.update(zip(on_gpu, tables))
    if rows:
        with compat.placed_on(group.cpu_device):
            given = list(rows.values())
            results.update(
                zip(rows, sparse.reduce_sparse(new(Allgather), given, divisor, options.wire_dtype))
            )
    return [results.get(index) for index in range(len(gradients))]


def device_of(group: Group, gradient: Tensor) -> str:
    return "" if tf.executing_eagerly() else gradient.device or group.device


def _describe(gradient: Gradient) -> str:
    if gradient is None:
        return "with no gradient"
    if isinstance(gradient, IndexedSlices):
        return f"sparse {gradient.dtype.name}"
    return variables.describe(gradient)


def reduce_arrays(
    group: Group, gradients: Sequence[Any], owners: Sequence[Variable], options: Options
) -> list[Any]:
    given = [np.asarray(gradient) for gradient in gradients if gradient is not None]
    for array in given:
        check_dtype(array.dtype, options.op)
    if options.weight is not None:
        part = weights.part_of_all(group, options.weight, options.name)
        options = options._replace(op="sum")
        given = [(a * part).astype(a.dtype) if part else np.zeros_like(a) for a in given]
    sent = [
        a.astype(options.wire_dtype(tf.as_dtype(a.dtype)).as_numpy_dtype, copy=False) for a in given
    ]
    collective = Allreduce(group, options.op, options.name, "gradients")
    collective.context = variables.manifest(
        owners, ["no gradient" if g is None else "array" for g in gradients]
    )
    results = zip(lower.now(collective, sent), given)
    restored = (result.astype(array.dtype, copy=False) for result, array in results)
    return [None if gradient is None else next(restored) for gradient in gradients]
