"""Reduces gradients over the replicas of this worker, and hands them on to the workers."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import Variable, tf
from graphsync.ops.allreduce import check_dtype
from graphsync.runtime.group import Group
from graphsync.training import weights, workers
from graphsync.training.gradients import scaled, stamp, values_of


def reduce(
    group: Group, gradients: Sequence[Any], owners: Sequence[Variable], options: Any
) -> list[Any]:
    # With no strategy, in_cross_replica_context() is still true inside a merge_call.
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        return _reduce_in_replica(group, gradients, owners, options)
    # A mirrored value is the same on all replicas, and counts as this worker's one value.
    columns = [compat.components(g)[: None if compat.is_per_replica(g) else 1] for g in gradients]
    weight = options.weight
    given = compat.components(weight)[: None if compat.is_per_replica(weight) else 1]
    return _reduce_columns(group, columns, owners, options, given)


def _reduce_in_replica(
    group: Group, gradients: Sequence[Any], owners: Sequence[Variable], options: Any
) -> list[Any]:
    # TensorFlow 1.15 can list each replica's copy of a variable, with a gradient for our own only.
    container = tf.distribute.get_strategy().extended.value_container
    places: dict[Any, list[int]] = {}
    for index, owner in enumerate(owners):
        is_copy = owner is not None and container(owner) is not owner
        places.setdefault(("copy", id(container(owner))) if is_copy else index, []).append(index)
    chosen = [next((i for i in at if gradients[i] is not None), at[0]) for at in places.values()]

    def merge(_: Any, boxes: Any) -> _Box:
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
    columns: Sequence[Sequence[Any]],
    owners: Sequence[Variable],
    options: Any,
    given_weights: Sequence[Any],
) -> list[Any]:
    """Each column holds one gradient from each replica, or one for all. So do the weights."""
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
                result.op: gradient
                for result, gradient in zip(results, own)
                if isinstance(gradient, tf.Tensor) and gradient.shape.is_fully_defined()
            }
        return results


def _weighted(
    group: Group, columns: Sequence[Sequence[Any]], given: Sequence[Any], options: Any
) -> list[Sequence[Any]]:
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


def _over_replicas(group: Group, column: Sequence[Any], owner: Variable, options: Any) -> Any:
    present = [gradient for gradient in column if gradient is not None]
    if not present:
        return None
    if not options.sparse_as_dense and all(isinstance(g, tf.IndexedSlices) for g in present):
        total = present[0]
        if len(present) > 1:
            values, indices = zip(*((g.values, g.indices) for g in present))
            total = tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), total.dense_shape)
    else:
        tensors = [_to_dense(group, gradient, owner) for gradient in present]
        total = tensors[0] if len(tensors) == 1 else tf.add_n(tensors)
    check_dtype(total.dtype, options.op)
    return scaled(total, len(column)) if options.op == "mean" else total


def _to_dense(group: Group, gradient: Any, owner: Variable) -> Any:
    known = owner is not None and tf.TensorShape(owner.shape).is_fully_defined()
    if isinstance(gradient, tf.IndexedSlices) and gradient.dense_shape is None and known:
        gradient = tf.IndexedSlices(
            gradient.values, gradient.indices, tf.constant(list(owner.shape))
        )
    tensor = tf.convert_to_tensor(gradient)
    if known and not tensor.shape.is_fully_defined():
        with compat.placed_on(workers.device_of(group, tensor)):
            tensor = tf.ensure_shape(tensor, owner.shape)  # Fusing and bucketing need the size.
    return tensor
