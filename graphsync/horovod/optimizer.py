"""Horovod's DistributedOptimizer."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any, Sequence

import graphsync as gs
from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression
from graphsync.horovod.gradients import Reducer
from graphsync.horovod.process_sets import global_process_set, group_of
from graphsync.ops import variables
from graphsync.ops.lowering import first_steps, provenance
from graphsync.training.gradients import values_of
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, Variable, tf


class DistributedOptimizer(gs.DistributedOptimizer):
    """As in Horovod, `compute_gradients` reduces and `apply_gradients` never does.

    The devices and groups only tune Horovod's speed, and are ignored. Given a Keras optimizer,
    it makes one of those.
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
        process_set: Any = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if op == mpi_ops.Adasum and average_aggregated_gradients:
            raise ValueError("Adasum cannot go with average_aggregated_gradients")
        reducer = Reducer(
            *(compression, sparse_as_dense, op, gradient_predivide_factor, groups, process_set),
            *(scale_local_gradients, backward_passes_per_step, average_aggregated_gradients),
        )
        super().__init__(optimizer, "sum" if op == mpi_ops.Sum else "mean")
        self.__dict__.update(
            _optimizer=optimizer,  # Scripts reach for it.
            _given_name=name,
            _reducer=reducer,
            process_set=process_set,
        )

    @functools.wraps(__init__)  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs.get("optimizer")
        if isinstance(optimizer, tf.train.Optimizer) or not hasattr(optimizer, "get_config"):
            return super().__new__(cls)
        given = inspect.signature(cls).bind(*args, **kwargs).arguments
        given.pop("use_locking", None)
        return importlib.import_module("graphsync.horovod.keras").DistributedOptimizer(**given)

    def register_local_var(self, var: Variable) -> None:
        """Its gradient is not reduced."""
        self._reducer.register_local(var)

    @property
    def _group(self) -> gs.Group:
        """A worker outside the process set trains alone."""
        group = group_of(self.process_set)
        return group if group.included() else group.alone()

    def _reduce(self, gradients: Sequence[Any], owners: Sequence[Variable]) -> list[Any]:
        if self._reducer.op == mpi_ops.Adasum or not (
            self._is_innermost or self._reducer.passes > 1
        ):
            return list(gradients)
        return self._reducer(
            gradients, owners, names.op_name("DistributedOptimizer", self._given_name)
        )

    def _apply(self, apply: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Operation:
        pairs = list(grads_and_vars)
        kwargs.pop("reduced", None)
        present = [
            (values_of(gradient), owner) for gradient, owner in pairs if gradient is not None
        ]
        if self._reducer.op == mpi_ops.Adasum:
            return self._with_adasum(lambda: apply(pairs, *args, **kwargs), [v for _, v in present])
        for source, (_, owner) in zip(provenance.trace([g for g, _ in present])[0], present):
            if source.backprop and self._group.size() > 1 and not self._reducer.is_local(owner):
                fix = "As in Horovod, only the optimizer's compute_gradients averages: use that."
                first_steps.warn_of_own_gradient(self._group, owner, fix)
        return super()._apply(apply, pairs, *args, reduced=True, **kwargs)

    def _find_schedule(self, gradients: Sequence[Any]) -> Tensor | None:
        found = provenance.schedule_of([values_of(g) for g in gradients if g is not None])
        return (
            None if self._reducer.passes == 1 else self._reducer.is_due if found is None else found
        )

    def _skip(self, global_step: Variable | None) -> Operation:
        """Horovod counts every backward pass."""
        return tf.no_op() if global_step is None else tf.group(global_step.assign_add(1))

    def _with_adasum(self, update: Any, owners: Sequence[Variable]) -> Operation:
        """Each worker updates its own weights, and Adasum then combines the changes."""
        if any(map(variables.is_on_ps, owners)):
            raise ValueError("Adasum combines the workers' own updates, and so cannot use a ps")

        def read() -> list[Tensor]:
            return [tf_compat.copy_of(variable.read_value()) for variable in owners]

        before = read()
        with tf.control_dependencies(before):
            updated = update()
        with tf.control_dependencies(None if updated is None else [updated]):
            changes = [new - old for new, old in zip(read(), before)]
        name = names.op_name("DistributedOptimizer", self._given_name)
        corrections = self._reducer.corrections(changes, owners, name)
        return tf.group([v.assign_add(change) for v, change in zip(owners, corrections)])
