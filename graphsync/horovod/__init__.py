"""Stands in for `horovod.tensorflow`, with the signatures and meanings of Horovod 0.28."""

from graphsync.horovod import compression, mpi_ops
from graphsync.horovod.absent import explain_absence as __getattr__
from graphsync.horovod.basics import *  # noqa: F403
from graphsync.horovod.compression import Compression
from graphsync.horovod.mpi_ops import Average, Max, Min, Sum, allgather, broadcast
from graphsync.horovod.optimizer import DistributedOptimizer
from graphsync.horovod.reduce import allreduce, grouped_allreduce
from graphsync.horovod.state import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_variables,
)
