"""Reduces gradients over the replicas of this worker, and hands them on to the workers."""

from __future__ import annotations

from typing import Any, Sequence, cast

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import IndexedSlices, Tensor, Variable, tf
from graphsync.ops.allreduce import check_dtype
from graphsync.runtime.group import Group
from graphsync.training import weights, workers
from graphsync.training.gradients import Gradient, scaled, stamp, values_of
from graphsync.training.options import Options


def reduce(
    group: Group, gradients: Sequence[Gradient], owners: Sequence[Variable], options: Options
) -> list[Gradient]:
    # With no strategy, in_cross_replica_context() is still true inside a merge_call.
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        return _reduce_in_replica(group, gradients, owners, options)
    columns = list(map(_column_of, gradients))
    return _reduce_columns(group, columns, owners, options, _column_of(options.weight))


def _column_of(value: object) -> Sequence[Any]:
    """Each replica's part of a value. A mirrored one is the same on all, and counts once."""
    parts = compat.components(value)
    return parts if compat.is_per_replica(value) else parts[:1]


def _reduce_in_replica(
    group: Group, gradients: Sequence[Gradient], owners: Sequence[Variable], options: Options
) -> list[Gradient]:
    # TensorFlow 1.15 can list each replica's copy of a variable, with a gradient for our own only.
    container = tf.distribute.get_strategy().extended.value_container
    places: dict[Any, list[int]] = {}
    for index, owner in enumerate(owners):
        is_copy = owner is not None and container(owner) is not owner
        places.setdefault(("copy", id(container(owner))) if is_copy else index, []).append(index)
    chosen = [next((i for i in at if gradients[i] is not None), at[0]) for at in places.values()]

    def merge(_: tf.distribute.Strategy, boxes: object) -> _Box:
        given, *columns = zip(*(box.items for box in compat.components(boxes)))
        return _Box(_reduce_columns(group, columns, [owners[i] for i in chosen], options, given))

    weight = options.weight
    if compat.is_per_replica(weight):
        weight = compat.components(weight)[compat.replica_number()]
    box = _Box([weight, *(gradients[index] for index in chosen)])
    results = dict(zip(chosen, tf.distribute.get_replica_context().merge_call(merge, (box,)).items))
    return [results.get(index) for index in range(len(gradients))]


class _Box:
    """Hides a list from merge_call, which would make one value of what all replicas share."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = list(items)


def _reduce_columns(
    group: Group,
    columns: Sequence[Sequence[Gradient]],
    owners: Sequence[Variable],
    options: Options,
    given_weights: Sequence[Any],
) -> list[Gradient]:
    """Reduces over the replicas, and then over the workers.

    Each column holds one gradient from each replica, or one for all. So do the weights.
    """
    reduction = provenance.Reduction(group)
    reduction.awaits_sync = tf.distribute.get_strategy().num_replicas_in_sync > 1
    with compat.placed_on(group.device), tf.name_scope("reduce_gradients"):
        if options.weight is not None:
            columns = _weighted(group, columns, given_weights, options)
            options = options._replace(op="sum")
        results = [_over_replicas(group, *pair, options) for pair in zip(columns, owners)]
        if not tf.executing_eagerly():
            reduction.given = [values_of(result) for result in results if result is not None]
        reduction.variables = [
            v for v, g in zip(owners, results) if v is not None and g is not None
        ]
        own = results
        if group.size() > 1 or not group.included():
            results = workers.reduce(group, own, owners, options, reduction)
        results = [stamp(result, reduction) for result in results]
        if reduction.ops:
            reduction.options = options
            reduction.sources = {
                cast(Tensor, result).op: gradient
                for result, gradient in zip(results, own)
                if isinstance(gradient, tf.Tensor) and gradient.shape.is_fully_defined()
            }
        return results


def _weighted(
    group: Group, columns: Sequence[Sequence[Gradient]], given: Sequence[Any], options: Options
) -> list[Sequence[Gradient]]:
    own = list(map(weights.as_weight, given))
    for place, weight in enumerate(own):
        theirs = [column if len(own) == 1 else column[place : place + 1] for column in columns]
        weights.note_in_backward_pass(
            group, [gradient for some in theirs for gradient in some], weight
        )
    parts = weights.parts_of_all(group, own, options.name)
    results: list[Sequence[Any]] = []
    for column in columns:
        factors = (
            parts if len(column) == len(parts) else [tf.add_n(parts) / len(column)] * len(column)
        )
        results.append(list(map(weights.times, column, factors)))
    return results


def _over_replicas(
    group: Group, column: Sequence[Gradient], owner: Variable, options: Options
) -> Gradient:
    present = [gradient for gradient in column if gradient is not None]
    if not present:
        return None
    sparse = [gradient for gradient in present if isinstance(gradient, IndexedSlices)]
    total: Tensor | IndexedSlices
    if len(sparse) == len(present) and not options.sparse_as_dense:
        total = sparse[0]
        if len(sparse) > 1:
            values, indices = zip(*((g.values, g.indices) for g in sparse))
            total = IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), total.dense_shape)
    else:
        tensors = [_to_dense(group, gradient, owner) for gradient in present]
        total = tensors[0] if len(tensors) == 1 else tf.add_n(tensors)
    check_dtype(total.dtype, options.op)
    return scaled(total, len(column)) if options.op == "mean" else total


def _to_dense(group: Group, gradient: Gradient, owner: Variable) -> Tensor:
    known = owner is not None and tf.TensorShape(owner.shape).is_fully_defined()
    if isinstance(gradient, IndexedSlices) and gradient.dense_shape is None and known:
        gradient = IndexedSlices(gradient.values, gradient.indices, tf.constant(list(owner.shape)))
    tensor = tf.convert_to_tensor(gradient)
    if known and not tensor.shape.is_fully_defined():
        with compat.placed_on(workers.device_of(group, tensor)):
            tensor = tf.ensure_shape(tensor, owner.shape)  # Fusing and bucketing need the size.
    return tensor
