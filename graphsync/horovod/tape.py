"""Horovod's gradient tapes."""

from __future__ import annotations

import functools
from typing import Any

from graphsync import compat
from graphsync.compat import tf
from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.gradients import Groups, HorovodSync
from graphsync.horovod.process_sets import ProcessSet, global_process_set


class _Distributed:
    _graphsync: HorovodSync

    def register_local_source(self, source: Any) -> None:
        """Keeps this variable's gradient from being reduced."""
        self._graphsync.register_local(source)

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
        sync = self._graphsync
        sync.op_name = lambda: names.op_name("DistributedGradientTape", None, (), use_generic_names)
        reduced = sync.reduce(gradients, list(map(compat.unwrapped, owners)))
        return tf.nest.pack_sequence_as(sources, reduced)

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
        is_local = self._graphsync.is_local
        return [p for p in pairs if is_local(p[0])], [p for p in pairs if not is_local(p[0])]


@functools.lru_cache(maxsize=None)
def _distributed(cls: type) -> type:
    return cls if issubclass(cls, _Distributed) else type(cls.__name__, (_Distributed, cls), {})


def _distribute(gradtape: tf.GradientTape, **options: Any) -> tf.GradientTape:
    tape: tf.GradientTape = object.__new__(_distributed(gradtape.__class__))
    vars(tape).update(vars(gradtape), _graphsync=HorovodSync(str, **options))
    return tape


def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    op: int = mpi_ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> tf.GradientTape:
    """A tape with what `gradtape` has recorded, whose gradients are reduced."""
    return _distribute(**locals())


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    op: int = mpi_ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> tf.GradientTape:
    """A DistributedGradientTape that does not reduce the gradients of the `local_layers`."""
    return _distribute(**locals())
