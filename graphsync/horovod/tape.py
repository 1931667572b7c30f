"""Horovod's gradient tapes."""

from __future__ import annotations

import functools
from typing import Any

from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression
from graphsync.horovod.gradients import Reducer, weights_of
from graphsync.horovod.process_sets import global_process_set
from graphsync.util.tf_compat import tf


class _Distributed:
    _graphsync_reducer: Reducer

    def register_local_source(self, source: Any) -> None:
        """Its gradient is not reduced."""
        self._graphsync_reducer.register_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        owners = tf.nest.flatten(sources)
        gradients = super().gradient(target, owners, output_gradients, **options)  # type: ignore[misc]
        name = names.op_name("DistributedGradientTape", None, (), use_generic_names)
        return tf.nest.pack_sequence_as(sources, self._graphsync_reducer(gradients, owners, name))

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Two lists of (source, gradient)."""
        pairs = list(
            zip(sources, self.gradient(target, sources, output_gradients, use_generic_names))
        )
        is_local = self._graphsync_reducer.is_local
        return [p for p in pairs if is_local(p[0])], [p for p in pairs if not is_local(p[0])]


@functools.lru_cache(maxsize=None)
def _distributed(cls: type) -> Any:
    return cls if issubclass(cls, _Distributed) else type(cls.__name__, (_Distributed, cls), {})


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = mpi_ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A tape with what `gradtape` has recorded, whose gradients are reduced."""
    tape = object.__new__(_distributed(gradtape.__class__))
    vars(tape).update(vars(gradtape))
    tape._graphsync_reducer = Reducer(
        *(compression, sparse_as_dense, op, gradient_predivide_factor, groups, process_set),
        scale_local_gradients,
    )
    return tape


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = mpi_ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Likewise, except for the weights of the `local_layers`."""
    tape = DistributedGradientTape(
        *(gradtape, device_dense, device_sparse, compression, sparse_as_dense, op),
        *(gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients),
    )
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape
