"""What Horovod's optimizers and its tape do with gradients."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import graphsync as gs
from graphsync.horovod import mpi_ops
from graphsync.horovod.compression import Compression
from graphsync.horovod.process_sets import group_of
from graphsync.horovod.reduce import grouped_allreduce
from graphsync.ops import variables
from graphsync.ops.lowering.provenance import Reduction
from graphsync.training.accumulation import Accumulator
from graphsync.training.gradients import scaled, stamp
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Tensor, tf

_KNOWN_COMPRESSION = {Compression.none: None, Compression.fp16: "fp16"}


class Reducer:
    """`groups` only tunes Horovod's speed, so it is checked and then ignored."""

    def __init__(
        self,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        predivide: float,
        groups: Any,
        process_set: Any,
        scale_local: bool,
        passes: int = 1,
        average_passes: bool = False,
    ) -> None:
        mpi_ops.op_name(op)
        if predivide != 1 and op != mpi_ops.Average:
            raise ValueError("gradient_predivide_factor needs op=hvd.Average")
        if passes < 1:
            raise ValueError(f"backward_passes_per_step must be 1 or more: {passes}")
        if not (groups is None or isinstance(groups, list) or groups > 0):
            raise ValueError(f"groups must be a number above 0, or lists of variables: {groups!r}")
        self.op, self.passes, self.process_set = op, passes, process_set
        self.is_due: Tensor | None = None  # With several passes: whether the latest is the last.
        self._compression, self._predivide = compression, predivide
        self._is_dense = sparse_as_dense or passes > 1
        self._scale_local, self._pass_divisor = scale_local, passes if average_passes else 1
        self._local: dict[int, Any] = {}
        self.accumulator = Accumulator(passes)

    def register_local(self, variable: Any) -> None:
        self._local[id(variables.unwrapped(variable))] = variable

    def is_local(self, variable: Any) -> bool:
        return id(variables.unwrapped(variable)) in self._local

    def __call__(self, gradients: Sequence[Any], owners: Sequence[Any], name: str) -> list[Any]:
        owners = list(map(variables.unwrapped, owners))
        gradients = _each(tf.convert_to_tensor, gradients) if self._is_dense else list(gradients)
        if self.passes == 1:
            return self._over_workers(gradients, owners, name)

        def reduce(totals: Sequence[Any], _: Any) -> list[Any]:
            return [scaled(g, self._pass_divisor) for g in self._over_workers(totals, owners, name)]

        group = group_of(self.process_set)
        results, self.is_due = self.accumulator.add(group, gradients, owners, reduce)
        return results

    def corrections(self, changes: Sequence[Tensor], owners: Sequence[Any], name: str) -> list[Any]:
        """What turns this worker's own changes to its weights into those of all workers."""

        def correct(totals: Sequence[Any], _: Any = None) -> list[Any]:
            return [a - b for a, b in zip(self._over_workers(totals, owners, name), totals)]

        if self.passes == 1:
            return correct(changes)
        results, is_due = self.accumulator.add(group_of(self.process_set), changes, owners, correct)
        return [result * tf.cast(is_due, result.dtype) for result in results]

    def _over_workers(
        self, gradients: Sequence[Any], owners: Sequence[Any], name: str
    ) -> list[Any]:
        group = group_of(self.process_set)
        shared = [
            i for i, owner in enumerate(owners) if group.included() and not self.is_local(owner)
        ]
        given = [scaled(gradients[index], self._predivide) for index in shared]
        reduced = self._reduce(given, [owners[index] for index in shared], name, group)
        results = {i: scaled(gradient, 1 / self._predivide) for i, gradient in zip(shared, reduced)}
        for index, (gradient, owner) in enumerate(zip(gradients, owners)):
            if index not in results and gradient is not None:
                divisor = group.size() if self._scale_local and self.is_local(owner) else 1
                results[index] = stamp(scaled(gradient, divisor), Reduction())
        return [results.get(index) for index in range(len(gradients))]

    def _reduce(
        self, gradients: list[Any], owners: list[Any], name: str, group: gs.Group
    ) -> list[Any]:
        if (
            self.op not in (mpi_ops.Average, mpi_ops.Sum)
            or self._compression not in _KNOWN_COMPRESSION
        ):
            present = [gradient for gradient in gradients if gradient is not None]
            options = {"process_set": self.process_set, "name": name, "ignore_name_scope": True}
            results = iter(
                grouped_allreduce(present, compression=self._compression, op=self.op, **options)
            )
            return _each(lambda _: stamp(next(results), Reduction()), gradients)
        # Horovod pairs by order. Only a Session's variables have names that can be trusted.
        are_named = not tf_compat.is_eager_outside() and all(hasattr(v, "assign") for v in owners)
        reduced = gs.reduce_gradients(
            list(zip(gradients, owners)) if are_named else gradients,
            mpi_ops.op_name(self.op),
            compression=_KNOWN_COMPRESSION[self._compression],
            name=name,
            group=group,
        )
        return [gradient for gradient, _ in reduced] if are_named else reduced


def _each(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]


def weights_of(layers: Any) -> list[Any]:
    """For `local_layers`."""
    given = tf.nest.flatten([] if layers is None else layers)
    if not all(hasattr(layer, "trainable_weights") for layer in given):
        raise ValueError(f"local_layers must be Keras layers: got {layers!r}")
    return [weight for layer in given for weight in layer.trainable_weights]
