"""Horovod's DistributedOptimizer."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any, Callable, Iterable, Sequence

import graphsync as gs
from graphsync import compat
from graphsync.compat import Method, Operation, Tensor, Variable, tf
from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.gradients import Groups, HorovodSync
from graphsync.horovod.process_sets import ProcessSet, global_process_set
from graphsync.ops import variables
from graphsync.training.gradients import Gradient


class DistributedOptimizer(gs.DistributedOptimizer):
    """Given a Keras optimizer, it makes one of those."""

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        name: str | None = None,
        use_locking: bool = False,
        device_dense: str = "",
        device_sparse: str = "",
        compression: type[Compressor] = Compression.none,
        sparse_as_dense: bool = False,
        backward_passes_per_step: int = 1,
        op: int = mpi_ops.Average,
        gradient_predivide_factor: float = 1.0,
        average_aggregated_gradients: bool = False,
        num_groups: int = 0,
        groups: Groups = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        op_name = functools.partial(names.op_name, "DistributedOptimizer", name)
        self._wrap(optimizer, HorovodSync(**{k: v for k, v in locals().items() if k != "self"}))
        if op == mpi_ops.Adasum and average_aggregated_gradients:
            raise ValueError("Adasum cannot go with average_aggregated_gradients")
        self.__dict__.update(_optimizer=optimizer, process_set=process_set)  # Scripts use them.

    @functools.wraps(__init__)  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs.get("optimizer")
        if isinstance(optimizer, tf.train.Optimizer) or not hasattr(optimizer, "get_config"):
            return super().__new__(cls)
        given = inspect.signature(cls).bind(*args, **kwargs).arguments
        given.pop("use_locking", None)
        return importlib.import_module("graphsync.horovod.keras").DistributedOptimizer(**given)

    def register_local_var(self, var: Variable) -> None:
        """Keeps this variable's gradient from being reduced."""
        self._sync.register_local(var)

    def _compute(
        self, compute: Method, *args: Any, **kwargs: Any
    ) -> list[tuple[Gradient, Variable]]:
        if self._sync.op == mpi_ops.Adasum:
            return compute(*args, **kwargs)
        return super()._compute(compute, *args, **kwargs)

    def _apply(
        self,
        apply: Method,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        *args: Any,
        **kwargs: Any,
    ) -> Operation:
        if self._sync.op != mpi_ops.Adasum:
            return super()._apply(apply, grads_and_vars, *args, **kwargs)
        pairs = list(grads_and_vars)
        kwargs.pop("reduced", None)
        owners = [owner for gradient, owner in pairs if gradient is not None]
        return self._with_adasum(lambda: apply(pairs, *args, **kwargs), owners)

    def _with_adasum(
        self, update: Callable[[], Operation | None], owners: Sequence[Variable]
    ) -> Operation:
        """Each worker updates its own weights, and Adasum then combines the changes."""
        if any(map(variables.is_on_ps, owners)):
            raise ValueError("Adasum combines the workers' own updates, and so cannot use a ps")
        gs.allow_drift(owners)  # Each worker rounds its own change.

        def read() -> list[Tensor]:
            return [compat.copy_of(variable.read_value()) for variable in owners]

        before = read()
        with tf.control_dependencies(before):
            updated = update()
        with tf.control_dependencies(None if updated is None else [updated]):
            changes = [new - old for new, old in zip(read(), before)]
        corrections = self._sync.corrections(changes, owners)
        return tf.group([v.assign_add(change) for v, change in zip(owners, corrections)])
