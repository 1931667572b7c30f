"""Joining the job, ranks, and the probes of Horovod's build."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from typing import Any, Iterable

import graphsync as gs
from graphsync import is_initialized, local_rank, local_size, rank, shutdown, size
from graphsync.cluster import launcher, world
from graphsync.horovod.absent import refuse_process_set
from graphsync.runtime import api
from graphsync.transport import cuda, libnccl
from graphsync.util.tf_compat import tf

__all__ = [
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "rocm_built",
    "shutdown",
    "size",
]

_places: list[tuple[int, int]] = []  # Every worker's local rank and local size.


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job. `comm` is an mpi4py communicator, or the ranks to work with."""
    refuse_process_set(process_sets)
    if not is_initialized():
        if _places:  # Horovod can start again after shutdown.
            api.forget()
        if isinstance(comm, Iterable):
            ranks, everyone = [int(rank) for rank in comm], world.start_mpi().COMM_WORLD
            comm = everyone.Create_group(everyone.Get_group().Incl(ranks)) if ranks else None
        gs.init(0, comm=comm)
        if api.current().is_alone and "mpi4py" in sys.modules:
            _mpi()  # The script may have left it to us to start MPI.
    elif _places:
        return
    _places[:] = gs.allgather_object((local_rank(), local_size()))


def _mpi() -> Any:
    is_child = api.current().is_alone and launcher.environment_is_claimed()
    with contextlib.suppress(gs.SetupError):
        return None if is_child else world.start_mpi()
    return None


def cross_rank() -> int:
    """This worker's number among those of the same local rank: in effect, its host's."""
    return sum(place == local_rank() for place, _ in _places[: rank()])


def cross_size() -> int:
    return sum(place == local_rank() for place, _ in _places)


def is_homogeneous() -> bool:
    return all(count == local_size() for _, count in _places)


def mpi_enabled() -> bool:
    return _mpi() is not None


def mpi_threads_supported() -> bool:
    mpi = _mpi()
    return mpi is not None and bool(mpi.Query_thread() == mpi.THREAD_MULTIPLE)


def mpi_built() -> bool:
    return "mpi4py" in sys.modules or importlib.util.find_spec("mpi4py") is not None


def cuda_built() -> bool:
    return bool(tf.test.is_built_with_cuda())


def nccl_built() -> int:
    """The NCCL that can be loaded, as its NCCL_VERSION_CODE, or 0."""
    try:
        major, minor, patch = libnccl.version()
    except cuda.GpuError:
        return 0
    return major * (10000 if (major, minor) >= (2, 9) else 1000) + minor * 100 + patch


def _not_built() -> bool:
    return False


gloo_enabled = gloo_built = ddl_built = ccl_built = rocm_built = _not_built
