"""The public names, which the package hands out."""

from graphsync.errors import (
    DeadlockError,
    Error,
    MismatchError,
    PeerFailedError,
    PeerFinishedError,
    SetupError,
    WaitTimeoutError,
)
from graphsync.graph.allgather import allgather, allgather_object
from graphsync.graph.allreduce import allreduce
from graphsync.graph.barrier import barrier
from graphsync.graph.broadcast import broadcast, broadcast_object, broadcast_variables
from graphsync.graph.gradients import reduce_gradients
from graphsync.graph.optimizer import DistributedOptimizer
from graphsync.graph.placement import describe_placement, replica_device_setter, worker_device
from graphsync.graph.shared_queue import shared_queue
from graphsync.graph.shared_variable import shared_variable
from graphsync.graph.weight_channel import WeightChannel
from graphsync.job import (
    abort,
    backend,
    cluster_spec,
    init,
    is_chief,
    is_initialized,
    is_ps,
    local_rank,
    local_size,
    rank,
    session_config,
    shutdown,
    size,
    target,
    workers_done,
)
from graphsync.session.drift import assert_in_sync
from graphsync.session.hooks import InitBarrierHook
from graphsync.session.initialize import initialize
from graphsync.session.monitored import MonitoredTrainingSession
from graphsync.session.session import Session

__all__ = [
    "DeadlockError",
    "DistributedOptimizer",
    "Error",
    "InitBarrierHook",
    "MismatchError",
    "MonitoredTrainingSession",
    "PeerFailedError",
    "PeerFinishedError",
    "Session",
    "SetupError",
    "WaitTimeoutError",
    "WeightChannel",
    "abort",
    "allgather",
    "allgather_object",
    "allreduce",
    "assert_in_sync",
    "backend",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "cluster_spec",
    "describe_placement",
    "init",
    "initialize",
    "is_chief",
    "is_initialized",
    "is_ps",
    "local_rank",
    "local_size",
    "rank",
    "reduce_gradients",
    "replica_device_setter",
    "session_config",
    "shared_queue",
    "shared_variable",
    "shutdown",
    "size",
    "target",
    "worker_device",
    "workers_done",
]
