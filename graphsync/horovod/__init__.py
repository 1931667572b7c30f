"""Stands in for `horovod.tensorflow`, with the signatures and meanings of Horovod 0.28."""

import importlib
from typing import Any

from graphsync.horovod import absent, aggregation, compression, elastic, functions, mpi_ops, util
from graphsync.horovod.aggregation import (
    LocalGradientAggregationHelper,
    LocalGradientAggregationHelperEager,
)
from graphsync.horovod.basics import *  # noqa: F403
from graphsync.horovod.compression import Compression
from graphsync.horovod.functions import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
)
from graphsync.horovod.mpi_ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    _allreduce,
    _grouped_allreduce,
    _grouped_reducescatter,
    _reducescatter,
    allgather,
    alltoall,
    barrier,
    broadcast,
    grouped_allgather,
    join,
)
from graphsync.horovod.optimizer import DistributedOptimizer
from graphsync.horovod.reduce import (
    allreduce,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from graphsync.horovod.runner import run
from graphsync.horovod.tape import DistributedGradientTape, PartialDistributedGradientTape
from graphsync.horovod.util import _executing_eagerly, check_num_rank_power_of_2, gpu_available

gradient_aggregation = gradient_aggregation_eager = aggregation


def __getattr__(name: str) -> Any:
    """What needs Keras is imported only when it is asked for."""
    if name in ("keras", "sync_batch_norm"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "SyncBatchNormalization":
        return __getattr__("sync_batch_norm").SyncBatchNormalization
    return absent.explain_absence(name)
