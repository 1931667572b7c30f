"""The public names, which the package hands out."""

from graphsync.ops.allgather import allgather, allgather_object
from graphsync.ops.allreduce import allreduce
from graphsync.ops.alltoall import alltoall
from graphsync.ops.barrier import barrier
from graphsync.ops.broadcast import broadcast, broadcast_object, broadcast_variables
from graphsync.ops.group import group
from graphsync.ops.reducescatter import reducescatter
from graphsync.ps.placement import describe_placement, replica_device_setter, worker_device
from graphsync.ps.shared_queue import shared_queue
from graphsync.ps.shared_variable import shared_variable
from graphsync.ps.weight_channel import WeightChannel
from graphsync.restarts import sessions
from graphsync.restarts.rows import RowSampler
from graphsync.restarts.state import State, elastic
from graphsync.runtime.api import (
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
from graphsync.runtime.group import Group
from graphsync.session.hooks import InitBarrierHook
from graphsync.session.initialize import initialize
from graphsync.session.join import join
from graphsync.session.monitored import MonitoredTrainingSession
from graphsync.session.session import Session
from graphsync.training.drift import allow_drift, assert_in_sync
from graphsync.training.normalization import batch_normalization, moments
from graphsync.training.optimizer import DistributedOptimizer
from graphsync.training.slots import gather_slots
from graphsync.training.sync import reduce_gradients
from graphsync.util.errors import (
    DeadlockError,
    Error,
    MismatchError,
    PeerFailedError,
    PeerFinishedError,
    SetupError,
    WaitTimeoutError,
)

sessions.install()

__all__ = [
    "DeadlockError",
    "DistributedOptimizer",
    "Error",
    "Group",
    "InitBarrierHook",
    "MismatchError",
    "MonitoredTrainingSession",
    "PeerFailedError",
    "PeerFinishedError",
    "RowSampler",
    "Session",
    "SetupError",
    "State",
    "WaitTimeoutError",
    "WeightChannel",
    "abort",
    "allgather",
    "allgather_object",
    "allow_drift",
    "allreduce",
    "alltoall",
    "assert_in_sync",
    "backend",
    "barrier",
    "batch_normalization",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "cluster_spec",
    "describe_placement",
    "elastic",
    "gather_slots",
    "group",
    "init",
    "initialize",
    "is_chief",
    "is_initialized",
    "is_ps",
    "join",
    "local_rank",
    "local_size",
    "moments",
    "rank",
    "reduce_gradients",
    "reducescatter",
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
