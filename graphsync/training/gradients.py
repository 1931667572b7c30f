"""reduce_gradients: over the replicas of this worker, and then over the workers."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from graphsync.ops import variables
from graphsync.ops.allgather import Allgather
from graphsync.ops.allreduce import Allreduce, check_dtype
from graphsync.ops.lowering import lower, provenance
from graphsync.ops.lowering.gradient import with_gradient
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.training import buckets, sparse, weights
from graphsync.util import tf_compat
from graphsync.util.checks import check_choice, check_name
from graphsync.util.tf_compat import Tensor, Variable, tf

_COMPUTED = (tf.Tensor, tf.IndexedSlices)
_COMPRESSION = {None: None, "fp16": tf.float16, "bf16": tf.bfloat16}


class ReduceOptions(NamedTuple):
    op: str
    compression: str | None
    sparse_as_dense: bool
    name: str | None = None
    weight: Any = None

    def checked(self) -> ReduceOptions:
        if self.weight is not None and self.op != "mean":
            raise ValueError('weight= makes a weighted mean, and so cannot go with op="sum"')
        check_choice("op", self.op, ("mean", "sum"))
        check_choice("compression", self.compression, list(_COMPRESSION))
        check_name(self.name)
        return self

    def wire_dtype(self, dtype: tf.DType) -> tf.DType:
        wide = dtype.base_dtype in (tf.float32, tf.float64)
        return _COMPRESSION[self.compression] if wide and self.compression else dtype.base_dtype


def reduce_gradients(
    grads_and_vars: Iterable[Any],
    op: str = "mean",
    *,
    compression: str | None = None,
    sparse_as_dense: bool = False,
    name: str | None = None,
    weight: Any = None,
    group: Group | None = None,
) -> list[Any]:
    """Reduces gradients over every replica of every worker.

    It may be called with no strategy, in a replica function, or in cross-replica context.

    Args:
        grads_and_vars: `(gradient, variable)` pairs, or bare gradients. None stays None, and
            IndexedSlices stay sparse. NumPy arrays and eager tensors are reduced at once.
        op: "mean" or "sum".
        compression: "fp16" or "bf16", to send float32 and float64 gradients in 16 bits.
        sparse_as_dense: Sends IndexedSlices as dense tensors, which is faster if most rows are hit.
        weight: A scalar, such as this worker's count of rows or tokens, by which the mean is
            weighted. With 0 the worker contributes nothing, even if its gradients are NaN.
        name, group: As for `allreduce`.

    Returns:
        A list of the same form. What has been reduced already is passed on as it is.

    Example:
        weight = tf.Variable(1.0)
        (gradient,) = gs.reduce_gradients(tf.gradients(weight * 3, [weight]), "sum")
        with gs.Session() as sess:
            gs.initialize(sess)
            assert sess.run(gradient) == 3 * gs.size()
    """
    options = ReduceOptions(op, compression, sparse_as_dense, name, weight).checked()
    group = api.group_of(group)
    if hasattr(grads_and_vars, "dtype") or isinstance(grads_and_vars, dict):
        raise TypeError("reduce_gradients takes a list: for a single tensor, use allreduce")
    items = list(grads_and_vars)
    are_pairs = [
        isinstance(item, (tuple, list)) and len(item) == 2 and hasattr(item[1], "dtype")
        for item in items
    ]
    if not any(are_pairs):
        return reduce_all(group, items, [None] * len(items), options)
    if not all(are_pairs):
        raise TypeError("pass either (gradient, variable) pairs or bare gradients, not a mixture")
    owners = [variable for _, variable in items]
    return list(
        zip(
            reduce_all(group, [gradient for gradient, _ in items], owners, options),
            owners,
        )
    )


def reduce_all(
    group: Group,
    gradients: Sequence[Any],
    owners: Sequence[Variable],
    options: ReduceOptions,
    even_if_reduced: bool = False,
) -> list[Any]:
    if all(g is None or isinstance(g, (np.ndarray, np.generic, float)) for g in gradients):
        if any(gradient is not None for gradient in gradients):
            return _reduce_arrays(group, gradients, owners, options)
    tensors = [
        i for i, g in enumerate(gradients) if isinstance(tf_compat.components(g)[0], _COMPUTED)
    ]
    if tensors and not even_if_reduced:
        flags = provenance.settled([values_of(gradients[index]) for index in tensors], group)
        done = {i: tf_compat.components(gradients[i])[0] for i, flag in zip(tensors, flags) if flag}
        if done:
            sources, _ = provenance.trace(list(map(values_of, done.values())))
            for index in [index for index, source in zip(done, sources) if not source.reduced]:
                done[index] = stamp(done[index], provenance.Reduction(group))  # Reduced by hand.
            rest = [None if index in done else g for index, g in enumerate(gradients)]
            fresh = reduce_all(group, rest, owners, options, True)
            return [done.get(index, gradient) for index, gradient in enumerate(fresh)]
    # With no strategy, in_cross_replica_context() is still true inside a merge_call.
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        return _reduce_in_replica(group, gradients, owners, options)
    # A mirrored value is the same on all replicas, and counts as this worker's one value.
    columns = [
        tf_compat.components(g)[: None if tf_compat.is_per_replica(g) else 1] for g in gradients
    ]
    weight = options.weight
    given = tf_compat.components(weight)[: None if tf_compat.is_per_replica(weight) else 1]
    return _reduce_columns(group, columns, owners, options, given)


def values_of(gradient: Any) -> Tensor:
    first = tf_compat.components(gradient)[0]
    return first.values if isinstance(first, tf.IndexedSlices) else tf.convert_to_tensor(first)


def _reduce_in_replica(
    group: Group, gradients: Sequence[Any], owners: Sequence[Variable], options: ReduceOptions
) -> list[Any]:
    # TensorFlow 1.15 can list each replica's copy of a variable, with a gradient for our own only.
    container = tf.distribute.get_strategy().extended.value_container
    places: dict[Any, list[int]] = {}
    for index, owner in enumerate(owners):
        is_copy = owner is not None and container(owner) is not owner
        places.setdefault(("copy", id(container(owner))) if is_copy else index, []).append(index)
    chosen = [next((i for i in at if gradients[i] is not None), at[0]) for at in places.values()]

    def merge(_: Any, boxes: Any) -> _Box:
        given, *columns = zip(*(box.items for box in tf_compat.components(boxes)))
        return _Box(_reduce_columns(group, columns, [owners[i] for i in chosen], options, given))

    weight = options.weight
    if tf_compat.is_per_replica(weight):
        weight = tf_compat.components(weight)[tf_compat.replica_number()]
    box = _Box([weight, *(gradients[index] for index in chosen)])
    results = dict(zip(chosen, tf.distribute.get_replica_context().merge_call(merge, (box,)).items))
    return [results.get(index) for index in range(len(gradients))]


class _Box:
    """Hides a list from merge_call, which would make one value of what all replicas share."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = list(items)


def _reduce_arrays(
    group: Group, gradients: Sequence[Any], owners: Sequence[Variable], options: ReduceOptions
) -> list[Any]:
    given = [np.asarray(gradient) for gradient in gradients if gradient is not None]
    for array in given:
        check_dtype(array.dtype, options.op)
    if options.weight is not None:
        part, options = (
            weights.part_of_all(group, options.weight, options.name),
            options._replace(op="sum"),
        )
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


def _reduce_columns(
    group: Group,
    columns: Sequence[Sequence[Any]],
    owners: Sequence[Variable],
    options: ReduceOptions,
    given_weights: Sequence[Any],
) -> list[Any]:
    """Each column holds one gradient from each replica, or one for all. So do the weights."""
    reduction = provenance.Reduction(group)
    with tf_compat.placed_on(group.device), tf.name_scope("reduce_gradients"):
        if options.weight is not None:
            columns, options = (
                _weighted(group, columns, given_weights, options),
                options._replace(op="sum"),
            )
        results = [_over_replicas(group, *pair, options) for pair in zip(columns, owners)]
        if not tf.executing_eagerly():
            reduction.given = [values_of(result) for result in results if result is not None]
        reduction.variables = [
            v for v, g in zip(owners, results) if v is not None and g is not None
        ]
        if group.size() > 1 or not group.included():
            results = _over_workers(group, results, owners, options, reduction)
        results = [None if result is None else stamp(result, reduction) for result in results]
    if not tf.executing_eagerly():
        state_of().reduced_variables.update(
            None if owner is None else variables.name_of(owner)
            for owner, result in zip(owners, results)
            if result is not None
        )
    return results


def _weighted(
    group: Group, columns: Sequence[Sequence[Any]], given: Sequence[Any], options: ReduceOptions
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


def _over_replicas(
    group: Group, column: Sequence[Any], owner: Variable, options: ReduceOptions
) -> Any:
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
        with tf_compat.placed_on(_device_of(group, tensor)):
            tensor = tf.ensure_shape(tensor, owner.shape)  # Fusing and bucketing need the size.
    return tensor


def scaled(gradient: Any, divisor: float) -> Any:
    if gradient is None or divisor == 1:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return gradient / divisor


def _over_workers(
    group: Group,
    gradients: Sequence[Any],
    owners: Sequence[Variable],
    options: ReduceOptions,
    reduction: provenance.Reduction,
) -> list[Any]:
    # Every bucket carries the whole list, so that none is applied if the workers' lists differ.
    context = variables.manifest(owners, [_describe(gradient) for gradient in gradients])

    def new(collective: Any, *args: Any) -> Any:
        result = collective(group, *args, options.name, "gradients")
        result.context, result.reduction = context, reduction
        return result

    rows = {i: g for i, g in enumerate(gradients) if isinstance(g, tf.IndexedSlices)}
    dense = {i: g for i, g in enumerate(gradients) if g is not None and i not in rows}
    sent = []
    for gradient in dense.values():
        with tf_compat.placed_on(_device_of(group, gradient)):
            sent.append(tf.cast(gradient, options.wire_dtype(gradient.dtype)))
    reduced = buckets.reduce_dense(group, sent, lambda: new(Allreduce, options.op))
    reduced = [tf.cast(r, given.dtype.base_dtype) for r, given in zip(reduced, dense.values())]
    backward = Allreduce(group, options.op, options.name).gradient
    results = dict(zip(dense, with_gradient(list(dense.values()), reduced, backward, apart=True)))
    if rows:
        with tf_compat.placed_on(group.cpu_device):
            divisor, given = group.size() if options.op == "mean" else 1, list(rows.values())
            results.update(
                zip(rows, sparse.reduce_sparse(new(Allgather), given, divisor, options.wire_dtype))
            )
    return [results.get(index) for index in range(len(gradients))]


def _device_of(group: Group, gradient: Tensor) -> str:
    return "" if tf.executing_eagerly() else gradient.device or group.device


def _describe(gradient: Any) -> str:
    if gradient is None:
        return "with no gradient"
    if isinstance(gradient, tf.IndexedSlices):
        return f"sparse {gradient.dtype.name}"
    return variables.describe(gradient)


def stamp(gradient: Any, reduction: provenance.Reduction) -> Any:
    """A copy that is known to be reduced. The original may be the user's own tensor."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    parts = [gradient.values, gradient.indices, gradient.dense_shape] if is_sparse else [gradient]
    copies = [tf.identity(part) for part in parts if part is not None]
    provenance.mark(copies, reduction)
    return tf.IndexedSlices(*copies) if is_sparse else copies[0]
