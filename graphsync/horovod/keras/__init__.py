"""Stands in for `horovod.tensorflow.keras`, on Keras 2 and 3."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

import tensorflow

from graphsync import horovod as hvd
from graphsync.compat import tf
from graphsync.horovod.absent import explain_absence as __getattr__
from graphsync.horovod.basics import *  # noqa: F403
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.keras import callbacks, elastic, optimizer
from graphsync.horovod.keras.backend import evaluate
from graphsync.horovod.keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from graphsync.horovod.mpi_ops import Adasum, Average, Sum


def broadcast_global_variables(root_rank: int) -> None:
    evaluate(hvd.broadcast_global_variables(root_rank))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: type[Compressor] = Compression.none,
) -> Any:
    """Reduces a value and gives a value, in graph mode too, as the next three functions do."""
    given, factors = tf.constant(value, name=name), (prescale_factor, postscale_factor)
    return evaluate(hvd.allreduce(given, average, "", "", compression, op, *factors))


def allgather(value: Any, name: str | None = None) -> Any:
    return evaluate(hvd.allgather(tf.constant(value, name=name)))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return evaluate(hvd.broadcast(tf.constant(value, name=name), root_rank))


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return evaluate(hvd.reducescatter(tf.constant(value, name=name), op=op))


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    compression: type[Compressor] = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and distributes its optimizer, whose state it keeps."""
    return optimizer.load(
        tensorflow.keras, filepath, custom_optimizers, custom_objects, compression
    )
