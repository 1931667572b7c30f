"""Horovod's DistributedOptimizer."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import graphsync as gs
from graphsync.horovod import mpi_ops
from graphsync.horovod.absent import refuse_process_set
from graphsync.horovod.compression import Compression
from graphsync.horovod.reduce import allreduce
from graphsync.training import backpressure
from graphsync.training.gradients import scaled
from graphsync.util.tf_compat import Operation, Tensor, Variable, tf


class DistributedOptimizer(gs.DistributedOptimizer):
    """As in Horovod, `compute_gradients` reduces and `apply_gradients` never does.

    The devices and groups only tune Horovod's speed, and are ignored.
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        name: str | None = None,
        use_locking: bool = False,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        backward_passes_per_step: int = 1,
        op: int = mpi_ops.Average,
        gradient_predivide_factor: float = 1.0,
        average_aggregated_gradients: bool = False,
        num_groups: int = 0,
        groups: Any = None,
        process_set: Any = None,
        scale_local_gradients: bool = True,
    ) -> None:
        refuse_process_set(process_set)
        mpi_ops.op_name(op)
        if gradient_predivide_factor != 1 and op != mpi_ops.Average:
            raise ValueError("gradient_predivide_factor needs op=hvd.Average")
        if backward_passes_per_step < 1:
            raise ValueError(
                f"backward_passes_per_step must be 1 or more: {backward_passes_per_step}"
            )
        super().__init__(optimizer)
        self._optimizer = optimizer  # Scripts reach for it.
        self._op, self._compression, self._predivide = op, compression, gradient_predivide_factor
        self._sparse_as_dense = sparse_as_dense
        self._passes, self._average_passes = backward_passes_per_step, average_aggregated_gradients
        self._is_due: Tensor | None = None

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Variable]]:
        with backpressure.own_gradients(args, kwargs):
            pairs = list(self._optimizer.compute_gradients(*args, **kwargs))
            owners = [variable for _, variable in pairs]
            gradients = [gradient for gradient, _ in pairs]
            reduce = self._reduce if self._passes == 1 else self._accumulate
            return list(zip(reduce(gradients, owners), owners))

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Operation:
        pairs = list(grads_and_vars)

        def apply() -> Operation:
            return gs.DistributedOptimizer.apply_gradients(
                self, pairs, *args, reduced=True, **kwargs
            )

        def only_count() -> Operation:
            step = tf.train.get_global_step()  # Horovod counts every backward pass.
            return tf.no_op() if step is None else tf.group(step.assign_add(1))

        if self._is_due is None:
            return apply()
        return tf.group(tf.cond(self._is_due, lambda: tf.group(apply()), only_count))

    def _reduce(self, gradients: Sequence[Any], owners: Sequence[Variable]) -> list[Any]:
        if self._sparse_as_dense:
            gradients = _each(tf.convert_to_tensor, gradients)
        gradients = [scaled(gradient, self._predivide) for gradient in gradients]
        known = {Compression.none: None, Compression.fp16: "fp16"}
        if self._op in (mpi_ops.Average, mpi_ops.Sum) and self._compression in known:
            pairs = gs.reduce_gradients(
                zip(gradients, owners),
                mpi_ops.op_name(self._op),
                compression=known[self._compression],
                name="Horovod",
            )
            reduced = [gradient for gradient, _ in pairs]
        else:
            reduced = _each(
                lambda g: allreduce(g, compression=self._compression, op=self._op), gradients
            )
        return [scaled(gradient, 1 / self._predivide) for gradient in reduced]

    def _accumulate(self, gradients: Sequence[Any], owners: Sequence[Variable]) -> list[Any]:
        """Adds the gradients up, and on every n-th pass reduces the totals and clears them."""
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        with tf.init_scope(), tf.name_scope("aggregation"):
            passes = _local_zeros([], tf.int32)
            stores = [_local_zeros(owners[i].shape, owners[i].dtype.base_dtype) for i in present]
        totals = [
            store.assign_add(tf.convert_to_tensor(gradients[i])) + 0
            for store, i in zip(stores, present)
        ]
        with tf.control_dependencies(totals):
            self._is_due = tf.equal(passes.assign_add(1) % self._passes, 0)

        def reduce_and_clear() -> list[Tensor]:
            reduced = self._reduce(totals, [owners[index] for index in present])
            with tf.control_dependencies(reduced):
                cleared = [store.assign(tf.zeros(store.shape, store.dtype)) for store in stores]
            with tf.control_dependencies(cleared):
                return [
                    tf.identity(total) / (self._passes if self._average_passes else 1)
                    for total in reduced
                ]

        so_far = [tf.convert_to_tensor(gradients[index]) for index in present]
        results = dict(
            zip(present, tf.cond(self._is_due, reduce_and_clear, lambda: so_far, strict=True))
        )
        return [results.get(index) for index in range(len(gradients))]


def _each(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]


def _local_zeros(shape: Any, dtype: tf.DType) -> Variable:
    keys = [tf.GraphKeys.LOCAL_VARIABLES]
    return tf.Variable(tf.zeros(shape, dtype), trainable=False, collections=keys, use_resource=True)
