"""backward_passes_per_step."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from graphsync.ops.lowering.provenance import Reduction
from graphsync.training.gradients import stamp
from graphsync.util.tf_compat import Tensor, Variable, tf


def accumulate(
    gradients: Sequence[Any],
    owners: Sequence[Variable],
    passes: int,
    reduce: Callable[[Sequence[Tensor], Sequence[Variable]], Sequence[Tensor]],
) -> tuple[list[Any], Tensor]:
    """Adds the gradients up, and on every n-th pass reduces the totals and clears them.

    Returns those, or on other passes the pass's own gradients; and whether it is an n-th pass.
    """
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    given = [tf.convert_to_tensor(gradients[index]) for index in present]
    with tf.init_scope(), tf.name_scope("aggregation"):
        count = _local_zeros([], tf.int32)
        stores = [_local_zeros(owners[i].shape, owners[i].dtype.base_dtype) for i in present]
    totals = [store.assign_add(gradient) + 0 for store, gradient in zip(stores, given)]
    reduction = Reduction()
    with tf.control_dependencies(totals):
        reduction.is_due = tf.equal(count.assign_add(1) % passes, 0)

    def reduce_and_clear() -> list[Tensor]:
        reduced = reduce(totals, [owners[index] for index in present])
        with tf.control_dependencies(reduced):
            cleared = [store.assign(tf.zeros(store.shape, store.dtype)) for store in stores]
        with tf.control_dependencies(cleared):
            return list(map(tf.identity, reduced))

    chosen = tf.cond(reduction.is_due, reduce_and_clear, lambda: given, strict=True)
    results = {index: stamp(result, reduction) for index, result in zip(present, chosen)}
    return [results.get(index) for index in range(len(gradients))], reduction.is_due


def _local_zeros(shape: Any, dtype: tf.DType) -> Variable:
    keys = [tf.GraphKeys.LOCAL_VARIABLES]
    return tf.Variable(tf.zeros(shape, dtype), trainable=False, collections=keys, use_resource=True)
