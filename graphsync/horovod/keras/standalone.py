"""Stands in for `horovod.keras`, which is for the `keras` package and has other signatures."""

from __future__ import annotations

import importlib
import os
from typing import Any, Mapping, Sequence

from graphsync.horovod import keras as shared
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.gradients import Groups
from graphsync.horovod.mpi_ops import Average


def __getattr__(name: str) -> Any:
    return getattr(shared, name)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Groups = None,
    **options: Any,
) -> Any:
    given = {key: value for key, value in locals().items() if key != "options"}
    return shared.DistributedOptimizer(**given, **options)


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    compression: type[Compressor] = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    keras = importlib.import_module("keras")
    return shared.optimizer.load(keras, filepath, custom_optimizers, custom_objects, compression)
