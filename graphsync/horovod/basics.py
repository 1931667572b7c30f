"""Joining the job, ranks, and the probes of Horovod's build."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from typing import Any, Iterable

import graphsync as gs
from graphsync import is_initialized, local_rank, local_size, rank, shutdown, size
from graphsync.cluster import launcher, world
from graphsync.compat import Tensor, tf
from graphsync.horovod import errors
from graphsync.horovod import process_sets as sets
from graphsync.horovod.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from graphsync.ops import timeline
from graphsync.runtime import api
from graphsync.transport import cuda, libnccl

__all__ = [
    "ProcessSet",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "process_set_included_op",
    "rank",
    "rank_op",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "size_op",
    "start_timeline",
    "stop_timeline",
]

_places: list[tuple[int, int]] = []  # Every worker's local rank and local size.


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job. `comm` is an mpi4py communicator, or the ranks to work with."""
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
    api.current().group.job_wide.mismatch_type = errors.MismatchError
    sets.start(() if process_sets is None or isinstance(process_sets, str) else process_sets)
    path = gs.broadcast_object(os.environ.get("HOROVOD_TIMELINE", "").strip())
    if path not in ("", "DYNAMIC"):
        start_timeline(path)


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Every worker calls it. The chief writes the file at `stop_timeline`, or at the end."""
    timeline.start(api.current(), file_path)


def stop_timeline() -> None:
    timeline.stop(api.current())


def rank_op(name: str | None = None) -> Tensor:
    return tf.constant(rank(), name=name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    return tf.constant(sets.group_of(process_set_id).size(), name=name)


def local_rank_op(name: str | None = None) -> Tensor:
    return tf.constant(local_rank(), name=name)


def local_size_op(name: str | None = None) -> Tensor:
    return tf.constant(local_size(), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """1 or 0; or Horovod's code for an unknown set."""
    group = sets.groups.get(process_set_id)
    return tf.constant(
        _basics.HOROVOD_PROCESS_SET_ERROR_UNKNOWN_SET if group is None else int(group.included()),
        name=name,
    )


class _basics:
    """What scripts use of Horovod's object of this name."""

    HOROVOD_PROCESS_SET_ERROR_UNKNOWN_SET = -3

    @staticmethod
    def _get_process_set_ids_and_ranks() -> dict[int, list[int]]:
        return {number: group.ranks for number, group in sets.groups.items()}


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
