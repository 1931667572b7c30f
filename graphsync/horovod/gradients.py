"""Horovod's options for the gradient sync."""

from __future__ import annotations

from typing import Any, Callable, List, Sequence, Union

import graphsync as gs
from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import Tensor, Variable, tf
from graphsync.horovod import mpi_ops
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.process_sets import ProcessSet, global_process_set, group_of
from graphsync.horovod.reduce import grouped_allreduce
from graphsync.training.gradients import Gradient, restamped, scaled, values_of
from graphsync.training.options import Options
from graphsync.training.sync import GradientSync

_KNOWN_COMPRESSION = {Compression.none: None, Compression.fp16: "fp16"}


# How Horovod fuses gradients: into so many groups, or these. It only tunes its speed.
Groups = Union[int, List[List[Variable]], None]


class HorovodSync(GradientSync):
    """A sync that takes Horovod's keywords. Those that only tune its speed are ignored."""

    trusts_doubtful = counts_passes = True

    def __init__(
        self,
        op_name: Callable[[], str],
        compression: type[Compressor] = Compression.none,
        sparse_as_dense: bool = False,
        op: int = mpi_ops.Average,
        gradient_predivide_factor: float = 1.0,
        groups: Groups = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        backward_passes_per_step: int = 1,
        average_aggregated_gradients: bool = False,
        local_layers: Any = None,
        **ignored: Any,
    ) -> None:
        passes, layers = backward_passes_per_step, tf.nest.flatten(local_layers or [])
        if gradient_predivide_factor != 1 and op != mpi_ops.Average:
            raise ValueError("gradient_predivide_factor needs op=hvd.Average")
        if passes < 1:
            raise ValueError(f"backward_passes_per_step must be 1 or more: {passes}")
        if not (groups is None or isinstance(groups, list) or groups > 0):
            raise ValueError(f"groups must be a number above 0, or lists of variables: {groups!r}")
        if not all(hasattr(layer, "trainable_weights") for layer in layers):
            raise ValueError(f"local_layers must be Keras layers: got {local_layers!r}")
        options = Options(
            op="mean" if mpi_ops.op_name(op) == "mean" else "sum",
            compression=_KNOWN_COMPRESSION.get(compression),
            sparse_as_dense=sparse_as_dense or passes > 1,
            accumulate=passes,
            averages_statistics=False,  # That is what SyncBatchNormalization is for.
        )
        super().__init__(options)
        self.op, self.process_set, self.op_name = op, process_set, op_name
        self.averages_passes = average_aggregated_gradients
        self._compression, self._predivide = compression, gradient_predivide_factor
        self._scales_local = scale_local_gradients
        self._local: dict[int, Any] = {}
        for layer in layers:
            for weight in layer.trainable_weights:
                self.register_local(weight)

    @property
    def group(self) -> gs.Group:
        """The group of the process set. A worker outside that set trains alone."""
        group = group_of(self.process_set)
        return group if group.included() else group.alone()

    def register_local(self, source: Any) -> None:
        source = compat.unwrapped(source)
        self._local[id(source)] = source
        if compat.is_variable(source):
            provenance.allow_drift(source)

    def is_local(self, source: object) -> bool:
        return id(compat.unwrapped(source)) in self._local

    def reduce_own(
        self, gradients: Sequence[Gradient], owners: Sequence[Variable], options: Options
    ) -> list[Gradient]:
        if options.sparse_as_dense:
            gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
        is_local, divisor = list(map(self.is_local, owners)), self._predivide
        shared = [None if local else scaled(g, divisor) for g, local in zip(gradients, is_local)]
        reduced = self._reduce_shared(shared, owners, options._replace(name=self.op_name()))
        size = group_of(self.process_set).size() if self._scales_local else 1
        own = [scaled(g, size) if local else None for g, local in zip(gradients, is_local)]
        return [
            mine if local else scaled(gradient, 1 / divisor)
            for mine, gradient, local in zip(restamped(own, self.group), reduced, is_local)
        ]

    def _reduce_shared(
        self, gradients: list[Gradient], owners: Sequence[Variable], options: Options
    ) -> list[Gradient]:
        is_known = self.op in (mpi_ops.Average, mpi_ops.Sum)
        if (is_known and self._compression in _KNOWN_COMPRESSION) or self.group.size() == 1:
            # Horovod pairs by order. Only a Session's variables have names that can be trusted.
            are_named = not compat.is_eager_outside() and all(map(compat.is_variable, owners))
            no_owners: list[Any] = [None] * len(owners)
            return super().reduce_own(gradients, owners if are_named else no_owners, options)
        reduced = grouped_allreduce(
            [gradient for gradient in gradients if gradient is not None],
            compression=self._compression,
            op=self.op,
            process_set=self.process_set,
            ignore_name_scope=True,
            name=options.name,
        )
        return restamped([None if g is None else reduced.pop(0) for g in gradients], self.group)

    def corrections(self, changes: Sequence[Tensor], owners: Sequence[Variable]) -> list[Tensor]:
        """What Adasum adds to this worker's changes to its weights, to get those of all."""

        def correct(totals: Sequence[Any], _: Tensor | None = None) -> list[Any]:
            return [a - b for a, b in zip(self.reduce_own(totals, owners, self.options), totals)]

        if self.options.accumulate == 1:
            return correct(changes)
        added = self.accumulator.add(self.group, changes, owners, correct)
        results = map(values_of, added.gradients)
        return [result * tf.cast(added.is_due, result.dtype) for result in results]
