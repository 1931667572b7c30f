"""Horovod's DistributedOptimizer."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import graphsync as gs
from graphsync.horovod import mpi_ops, names
from graphsync.horovod.absent import refuse_process_set
from graphsync.horovod.accumulation import accumulate
from graphsync.horovod.compression import Compression
from graphsync.horovod.reduce import allreduce
from graphsync.ops.lowering import first_steps, provenance
from graphsync.training.gradients import scaled, values_of
from graphsync.util.tf_compat import Operation, Variable, tf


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
        super().__init__(optimizer, "sum" if op == mpi_ops.Sum else "mean")
        self.__dict__.update(
            _optimizer=optimizer,  # Scripts reach for it.
            _given_name=name,
            _op=op,
            _compression=compression,
            _predivide=gradient_predivide_factor,
            _sparse_as_dense=sparse_as_dense,
            _passes=backward_passes_per_step,
            _pass_divisor=backward_passes_per_step if average_aggregated_gradients else 1,
            _is_due=None,
        )

    def _reduce(self, gradients: Sequence[Any], owners: Sequence[Variable]) -> list[Any]:
        name = names.op_name("DistributedOptimizer", self._given_name)
        if self._passes == 1:
            return self._over_workers(gradients, owners, name)

        def reduce(totals: Sequence[Any], chosen: Sequence[Variable]) -> list[Any]:
            return [scaled(g, self._pass_divisor) for g in self._over_workers(totals, chosen, name)]

        results, self._is_due = accumulate(gradients, owners, self._passes, reduce)
        return results

    def _apply(self, apply: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Operation:
        pairs = list(grads_and_vars)
        present = [
            (values_of(gradient), owner) for gradient, owner in pairs if gradient is not None
        ]
        sources, reductions = provenance.trace([values for values, _ in present])
        for source, (_, owner) in zip(sources, present):
            if source.backprop and self._group.size > 1:
                fix = "As in Horovod, only the optimizer's compute_gradients averages: use that."
                first_steps.warn_of_own_gradient(self._group, owner, fix)
        update = functools.partial(
            super()._apply, apply, pairs, *args, **{**kwargs, "reduced": True}
        )
        if self._is_due is None:
            return update()
        step = args[0] if args else kwargs.get("global_step")

        def only_count() -> Operation:  # Horovod counts every backward pass.
            return tf.no_op() if step is None else tf.group(step.assign_add(1))

        # Each call of compute_gradients keeps a count of its own.
        is_due = next((r.is_due for r in reductions if r.is_due is not None), self._is_due)
        return tf.group(tf.cond(is_due, lambda: tf.group(update()), only_count))

    def _over_workers(
        self, gradients: Sequence[Any], owners: Sequence[Variable], name: str
    ) -> list[Any]:
        if not self._is_innermost:
            return list(gradients)
        if self._sparse_as_dense:
            gradients = _each(tf.convert_to_tensor, gradients)
        gradients = [scaled(gradient, self._predivide) for gradient in gradients]
        known = {Compression.none: None, Compression.fp16: "fp16"}
        if self._op in (mpi_ops.Average, mpi_ops.Sum) and self._compression in known:
            pairs = gs.reduce_gradients(
                zip(gradients, owners),
                mpi_ops.op_name(self._op),
                compression=known[self._compression],
                name=name,
            )
            reduced = [gradient for gradient, _ in pairs]
        else:
            reduced = _each(
                lambda g: allreduce(
                    g, compression=self._compression, op=self._op, name=name, ignore_name_scope=True
                ),
                gradients,
            )
        return [scaled(gradient, 1 / self._predivide) for gradient in reduced]


def _each(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]
