"""Horovod's helpers for backward_passes_per_step, on which scripts build their own optimizers."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from graphsync import compat
from graphsync.compat import Operation, Tensor, Variable, tf
from graphsync.horovod.gradients import HorovodSync
from graphsync.horovod.process_sets import ProcessSet, global_process_set
from graphsync.training import accumulation, updates
from graphsync.training.gradients import Gradient, restamped
from graphsync.training.options import Options

Reduce = Callable[[Sequence[Any], Sequence[Variable]], Sequence[Any]]


class _ScriptsSync(HorovodSync):
    """The script's own function does the reducing."""

    def __init__(self, allreduce_func: Reduce, **options: Any) -> None:
        super().__init__(lambda: "LocalGradientAggregationHelper", **options)
        self._allreduce_func = allreduce_func

    def _reduce_shared(
        self, gradients: list[Gradient], owners: Sequence[Variable], options: Options
    ) -> list[Gradient]:
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        reduced = self._allreduce_func([gradients[p] for p in places], [owners[p] for p in places])
        results = dict(zip(places, reduced))
        return restamped([results.get(place) for place in range(len(gradients))], self.group)


class LocalGradientAggregationHelperEager:
    """Adds gradients up, and reduces and applies them on every Nth pass."""

    def __init__(
        self,
        backward_passes_per_step: int,
        allreduce_func: Reduce,
        sparse_as_dense: bool,
        average_aggregated_gradients: bool,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        self.backward_passes_per_step = backward_passes_per_step
        self._sync = _ScriptsSync(
            allreduce_func,
            backward_passes_per_step=backward_passes_per_step,
            sparse_as_dense=sparse_as_dense,
            average_aggregated_gradients=average_aggregated_gradients,
            process_set=process_set,
            scale_local_gradients=scale_local_gradients,
        )
        self._is_due: Tensor | None = None

    def register_local_var(self, var: Variable) -> None:
        """Keeps this variable's gradient from being reduced."""
        self._sync.register_local(var)

    def compute_gradients(
        self, grads: Sequence[Gradient], vars: Sequence[Variable]
    ) -> list[Gradient]:
        """Returns the reduced sums on the last pass, and the pass's own gradients on the others."""
        owners = list(map(compat.unwrapped, vars))
        reduced = self._sync.reduce(list(grads), owners)
        self._is_due = self._sync.is_due_for(owners[0])
        return reduced

    def apply_gradients(
        self, apply_grads_closure: Callable[[], Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls the closure on the last pass. On the others it only counts the step."""
        if self._is_due is None:
            return apply_grads_closure()
        counters = [kwargs.get("global_step")]
        if hasattr(optimizer, "iterations"):
            counters.append(compat.pass_counter(optimizer))
        steps = [each for each in counters if each is not None]
        for step in steps:
            accumulation.note_step(step, self._is_due)

        def count() -> Operation:
            return tf.group([step.assign_add(1) for step in steps])

        return updates.on_last_pass(self._is_due, apply_grads_closure, count)


class LocalGradientAggregationHelper(LocalGradientAggregationHelperEager):
    """The eager helper, under the name and with the arguments that Horovod has for graphs."""

    _OPTIMIZER_TYPE_KERAS = "optimizer_type_keras"
    _OPTIMIZER_TYPE_LEGACY = "optimizer_type_legacy"

    def __init__(
        self,
        backward_passes_per_step: int,
        allreduce_func: Reduce,
        sparse_as_dense: bool,
        average_aggregated_gradients: bool,
        rank: int,
        optimizer_type: str,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        name: str = "",
    ) -> None:
        super().__init__(
            backward_passes_per_step,
            allreduce_func,
            sparse_as_dense,
            average_aggregated_gradients,
            process_set,
            scale_local_gradients,
        )
        self.rank, self.optimizer_type, self.name = rank, optimizer_type, name

    def compute_gradients(
        self, grads: Sequence[Gradient], vars: Sequence[Variable]
    ) -> list[Gradient]:
        reduced = super().compute_gradients(grads, vars)
        if self.optimizer_type == self._OPTIMIZER_TYPE_KERAS:
            from graphsync.horovod.keras import backend  # Other scripts must not import Keras.

            backend.initialize_later(self._sync.accumulator.variables())
        return reduced
