"""DistributedOptimizer."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from graphsync.ops import variables
from graphsync.ops.barrier import barrier_op
from graphsync.ops.lowering import native, provenance, py_func
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.training import backpressure, buckets
from graphsync.training.gradients import ReduceOptions, reduce_all, scaled
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, Variable, tf


class DistributedOptimizer(tf.train.Optimizer):
    """Makes an optimizer train on the gradients of all workers, each counted once.

    Variables and slots keep the names they have without it. On ps variables it is synchronous:
    the update happens once, and the train op ends everywhere only after that.

    Args:
        optimizer: Any `tf.compat.v1.train.Optimizer`.
        op, compression, sparse_as_dense: As for `reduce_gradients`.
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        op: str = "mean",
        *,
        compression: str | None = None,
        sparse_as_dense: bool = False,
    ) -> None:
        if isinstance(optimizer, tf.train.SyncReplicasOptimizer):
            raise TypeError(
                "DistributedOptimizer replaces SyncReplicasOptimizer: wrap the optimizer that "
                "you gave to it, and drop its hook"
            )
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(
                f"optimizer must be a tf.compat.v1.train.Optimizer instance, not {optimizer!r}. "
                "With another kind, pass the gradients through reduce_gradients."
            )
        # The base class is not initialised: with no state of our own, its methods and object
        # checkpoints find the wrapped optimizer's through __getattr__.
        self._wrapped = optimizer
        self._options = ReduceOptions(op, compression, sparse_as_dense).checked()
        self._computed_eagerly = False

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def get_slot(self, *args: Any, **kwargs: Any) -> Variable:
        return self._wrapped.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._wrapped.get_slot_names(*args, **kwargs)

    def variables(self) -> list[Variable]:
        return self._wrapped.variables()

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Variable]]:
        """The wrapped optimizer's gradients, reduced. Clipping them clips the whole batch's."""
        with backpressure.own_gradients(args, kwargs):
            pairs = list(self._wrapped.compute_gradients(*args, **kwargs))
            gradients, owners = [gradient for gradient, _ in pairs], [owner for _, owner in pairs]
            if tf_compat.loss_was_divided_by_replicas():
                gradients = [scaled(gradient, 1 / _replicas()) for gradient in gradients]
            self._computed_eagerly = tf.executing_eagerly()
            return list(zip(reduce_all(gradients, owners, self._options), owners))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
        *,
        reduced: bool | None = None,
        **kwargs: Any,
    ) -> Operation:
        """Reduces the gradients that have not been reduced yet, and applies all.

        Those that derive from `compute_gradients` or `reduce_gradients` alone are passed on.
        `reduced=True` passes all on, and `reduced=False` reduces all.
        """
        if reduced not in (None, True, False):
            raise TypeError(f"reduced must be True, False or None, not {reduced!r}")
        pairs = list(grads_and_vars)
        owners = [variable for _, variable in pairs]
        gradients = [_as_gradient(gradient, variable) for gradient, variable in pairs]
        given = {"global_step": global_step, "name": name}
        kwargs.update((key, value) for key, value in given.items() if value is not None)
        if all(gradient is None for gradient in gradients):
            return self._wrapped.apply_gradients(pairs, **kwargs)  # It has the usual complaint.
        on_ps = _are_on_ps([v for g, v in zip(gradients, owners) if g is not None])
        gradients = self._reduce_the_rest(gradients, owners, reduced)
        if api.size() == 1 or tf.executing_eagerly():
            return self._apply(gradients, owners, kwargs)

        _, reductions = provenance.trace([_values(g) for g in gradients if g is not None])
        update = (self._apply_once if on_ps else self._apply)(gradients, owners, kwargs)
        with tf_compat.placed_on(api.current().cpu_device), tf.control_dependencies([update]):
            counted = _count_update(reductions)
        train_ops = tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)
        train_ops[:] = [counted if op is update else op for op in train_ops]
        return counted

    def _distributed_apply(
        self, distribution: Any, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Operation:
        """What TensorFlow's own wrappers, and old code, call in cross-replica context."""
        return self.apply_gradients(grads_and_vars, global_step, name)

    def _reduce_the_rest(
        self, gradients: Sequence[Any], owners: Sequence[Variable], reduced: bool | None
    ) -> list[Any]:
        pending = [gradient is not None and not reduced for gradient in gradients]
        if reduced is None:
            present = [index for index, wanted in enumerate(pending) if wanted]
            sources, _ = provenance.trace([_values(gradients[index]) for index in present])
            for index, source in zip(present, sources):
                pending[index] = self._needs_reducing(source, owners[index])
        self._computed_eagerly = False
        # What is passed on is the same on all replicas, and is taken from the first.
        results = [tf_compat.components(gradient)[0] for gradient in gradients]
        if any(pending):
            chosen = [g if wanted else None for g, wanted in zip(gradients, pending)]
            fresh = reduce_all(chosen, owners, self._options)
            results = [new if wanted else old for new, old, wanted in zip(fresh, results, pending)]
        return results

    def _needs_reducing(self, source: provenance.Sources, owner: Variable) -> bool:
        own = source.local or source.backprop
        if source.reduced and not own:
            return False
        if self._options.op == "mean":
            return True  # The mean of equal values is that value.
        name = variables.name_of(owner)
        if tf.executing_eagerly():
            reduced_before = self._computed_eagerly
        else:  # A feed or an accumulator may hold what an earlier reduction gave.
            reduced_before = bool({name, None} & state_of().reduced_variables)
        if source.reduced or (
            not source.backprop and (source.allreduced or (own and reduced_before))
        ):
            raise ValueError(
                f"cannot tell whether the gradient of {name} has been summed over the workers "
                "already, and a second sum would multiply it. Pass reduced=True to "
                "apply_gradients if it has, or reduced=False if it is this worker's own."
            )
        return True

    def _apply(
        self, gradients: Sequence[Any], owners: Sequence[Variable], kwargs: dict[str, Any]
    ) -> Operation:
        def in_replica() -> Operation:
            # Under a strategy apply_gradients sums over the replicas, so each hands in its share.
            shares = [scaled(gradient, _replicas()) for gradient in gradients]
            return self._wrapped.apply_gradients(list(zip(shares, owners)), **kwargs)

        if tf.distribute.has_strategy() and tf.distribute.in_cross_replica_context():
            strategy = tf.distribute.get_strategy()
            return strategy.group(strategy.extended.call_for_each_replica(in_replica))
        return in_replica()

    def _apply_once(
        self, gradients: Sequence[Any], owners: Sequence[Variable], kwargs: dict[str, Any]
    ) -> Operation:
        """The chief updates the ps, after all have read it and before any goes on."""
        with tf_compat.placed_on(api.current().device):
            # Until the last bucket is in, a worker may still need a variable's old value.
            all_in = tf.group([_values(g) for g in gradients if g is not None])
            with tf.control_dependencies([all_in]):
                gradients = _sent_together([_copy(gradient) for gradient in gradients], owners)
        update = self._apply(gradients, owners, kwargs)  # Everyone needs the same slots.
        with tf.control_dependencies([update if api.is_chief() else all_in]):
            applied = barrier_op("update")
        train_ops = tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)
        train_ops[:] = [applied if op is update else op for op in train_ops]
        return applied


def _count_update(reductions: Sequence[provenance.Reduction]) -> Operation:
    if reductions and native.is_open() and all(r.site is not None for r in reductions):
        return tf.group([native.count_update(reduction) for reduction in reductions])

    def count() -> None:
        for reduction in reductions:
            reduction.updates.value += 1

    return py_func.python_op(count, [], [])


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _as_gradient(gradient: Any, variable: Variable) -> Any:
    first = tf_compat.components(gradient)[0]
    if first is not gradient or gradient is None or isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.convert_to_tensor(gradient, dtype_hint=variables.dtype_of(variable))


def _values(gradient: Any) -> Tensor:
    first = tf_compat.components(gradient)[0]
    return first.values if isinstance(first, tf.IndexedSlices) else tf.convert_to_tensor(first)


def _copy(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(
            tf.identity(gradient.values), gradient.indices, gradient.dense_shape
        )
    return None if gradient is None else tf.identity(gradient)


def _sent_together(gradients: Sequence[Any], owners: Sequence[Variable]) -> list[Any]:
    """Joins the small gradients for each ps, and splits them there: each tensor costs an RPC."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index, (gradient, owner) in enumerate(zip(gradients, owners)):
        if isinstance(gradient, tf.Tensor) and gradient.shape.is_fully_defined():
            if variables.size_of(gradient) < buckets.FUSE_BYTES:
                groups.setdefault((owner.device, gradient.dtype.name), []).append(index)
    results = list(gradients)
    for (device, _), group in groups.items():
        members = [gradients[index] for index in group]
        joined = buckets.join(members)
        with tf_compat.placed_on(device):
            for index, piece in zip(group, buckets.split(joined, members)):
                results[index] = piece
    return results


def _are_on_ps(var_list: Sequence[Variable]) -> bool:
    examples = {variables.is_on_ps(variable): variables.name_of(variable) for variable in var_list}
    if len(examples) > 1:
        raise ValueError(
            f"{examples[True]} is on a ps and {examples[False]} on this worker. The first is "
            "updated once and the second on every worker, so apply them in separate calls."
        )
    return True in examples
