"""Joining and leaving the job, and asking about it. Holds the process's one job."""

from __future__ import annotations

import os
from typing import Any, NoReturn, Sequence

from graphsync import compat
from graphsync.cluster import launcher
from graphsync.cluster.keys import Key
from graphsync.cluster.options import Options
from graphsync.compat import tf
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job
from graphsync.runtime.startup import join
from graphsync.util.base_errors import SetupError
from graphsync.util.log import logger

_job: Job | None = None
_unjoined: Job | None = None  # For a process that has no launcher, and never calls `init`.
_owner = 0  # A forked child has its parent's memory, but no part in its job.
_inherited: list[Job] = []  # Kept, as destructors would act on the parent's MPI and servers.


def current() -> Job:
    global _unjoined
    if _job is None and not launcher.shows_a_job():
        _unjoined = _unjoined or join(Options())
        return _unjoined
    if _job is None:
        raise SetupError("this process has not joined a job: call graphsync.init() first")
    if _owner != os.getpid():
        raise SetupError(
            "this process was forked from a task of the job, and is not one itself. "
            "Pass it what it needs, or call graphsync.init() to let it run alone."
        )
    return _job


def group_of(given: Group | None) -> Group:
    """The Group that a `group=` argument stands for."""
    if given is None:
        return current().group
    if not isinstance(given, Group):
        raise TypeError(f"group must come from graphsync.group(ranks), and is {given!r}")
    return given


def is_initialized() -> bool:
    """Whether this process has joined a job and not left it.

    Example:
        if not gs.is_initialized():
            gs.init()
    """
    return _job is not None and _owner == os.getpid() and not _job.has_left


def init(
    num_ps: int | None = None,
    *,
    backend: str = "auto",
    timeout_secs: float | None = 1800,
    deadlock_secs: float | None = 50,
    comm: Any = None,
    cluster: Any = None,
    job_name: str | None = None,
    task_index: int | str | None = None,
    servers: bool = False,
    block_ps: bool = True,
    allow_hosts: str | Sequence[str] | None = None,
) -> None:
    """Joins the job, and returns once all its tasks have.

    The job is the first of these that exists: the `cluster` arguments, `comm`, the ranks of an
    MPI launcher, TF_CONFIG, this process alone. A second call does nothing if it has the same
    arguments or none.

    Args:
        num_ps: How many of the MPI ranks, the last ones, are parameter servers.
        backend: What carries gradients: "auto", "shm", "mpi", "grpc" or "nccl"; or "host",
            which is "auto" without NCCL.
        timeout_secs: How long to wait for a slow task. None is for ever.
        deadlock_secs: How long all workers may wait for different things. None is for ever.
        comm: An mpi4py communicator to use in place of all ranks.
        cluster: A `tf.train.ClusterSpec`, or a dict from job names to addresses.
        job_name: This task's job in `cluster`.
        task_index: This task's index in that job.
        servers: Run Sessions on TensorFlow servers even with no ps, for shared state.
        block_ps: A ps serves inside this call and then exits 0. If False, it returns.
        allow_hosts: Hosts or networks from which any user may run ops on this task's server.

    Example:
        gs.init(timeout_secs=600)
        print(f"worker {gs.rank()} of {gs.size()}")
    """
    options = Options(
        num_ps=num_ps,
        backend=backend,
        timeout_secs=timeout_secs,
        deadlock_secs=deadlock_secs,
        comm=comm,
        cluster=cluster,
        job_name=job_name,
        task_index=task_index,
        servers=servers,
        block_ps=block_ps,
        allow_hosts=allow_hosts,
    )
    enter(options)


def enter(options: Options, key: Key | None = None) -> None:
    global _job, _owner
    if _job is not None and _owner != os.getpid():
        _inherited.append(_job)
    elif _job is not None and not (_job.has_left and _job.is_alone):
        if _job.has_left:
            raise SetupError("this process has left its job, and a process joins only one")
        if options not in (Options(), _job.options):
            raise SetupError(
                f"init() was already called, with {_job.options.differences(options)}. "
                "A process joins one job: pass the same arguments, or none."
            )
        return
    if _job is None and not compat.is_tested() and not launcher.is_later_rank():
        tested = ", ".join(f"{major}.{minor}" for major, minor in compat.TESTED_VERSIONS)
        logger.warning(
            "graphsync: TensorFlow %s is untested; the tested versions are %s. "
            "`graphsync doctor` runs a small job to check it.",
            tf.__version__,
            tested,
        )
    job = join(options, key)
    _job, _owner = job, os.getpid()
    if _unjoined is not None and not job.is_alone:
        raise SetupError(
            "graphsync has been used before init(), and has answered as for a single process. "
            "Call graphsync.init() first."
        )
    if is_ps() and options.block_ps:
        job.serve()


def forget() -> None:
    """Lets `init` start another job. For the test harness, whose processes all do so together."""
    global _job, _unjoined
    _job = _unjoined = None
    launcher.release_environment()


def shutdown() -> None:
    """Leaves the job. Workers that go on reducing get an OutOfRangeError. It runs at exit.

    Example:
        gs.shutdown()
        assert not gs.is_initialized()
    """
    if is_initialized():
        current().leave()


def abort(message: str) -> NoReturn:
    """Fails the job. A launcher ends all its tasks; without one, they raise PeerFailedError.

    Example:
        loss = gs.allreduce(0.25)
        if loss > 1000:
            gs.abort(f"the loss has grown to {loss}")
    """
    raise current().abort(message)


def rank() -> int:
    """This worker's number, from 0. A ps or an evaluator has none, and raises.

    Example:
        files = ["a", "b", "c", "d"][gs.rank() :: gs.size()]
        assert gs.allreduce(len(files), "sum") == 4
    """
    return current().group.rank()


def size() -> int:
    """The number of workers.

    Example:
        assert gs.allreduce(1, "sum") == gs.size()
    """
    return current().group.size()


def local_rank() -> int:
    """This worker's number among the workers on its host.

    Example:
        if gs.local_rank() == 0:
            print("downloading the data to this host")
        gs.barrier()
    """
    rank()
    return current().task_server.local_rank


def local_size() -> int:
    """The number of workers on this worker's host.

    Example:
        input_threads = max(1, 16 // gs.local_size())
    """
    rank()
    return current().task_server.local_size


def is_chief() -> bool:
    """Whether this is worker 0, which restores and writes checkpoints.

    Example:
        checkpoint_dir = "checkpoints" if gs.is_chief() else None
    """
    return current().layout.rank == 0


def is_ps() -> bool:
    """Whether this task is a parameter server.

    Example:
        gs.init(num_ps=1, block_ps=False)
        if not gs.is_ps():
            assert gs.rank() < gs.size()
    """
    layout = current().layout
    return layout.me in layout.ps


def workers_done() -> bool:
    """Whether every worker has left. Raises PeerFailedError if the job has failed instead.

    Example:
        import time

        gs.init(num_ps=1, block_ps=False)
        while gs.is_ps() and not gs.workers_done():
            time.sleep(0.1)
    """
    job = current()
    job.check()
    if job.liveness is not None:
        return job.liveness.workers_done()
    return job.has_left and job.group.size() == 1


def backend() -> str:
    """What carries gradients: "local", "shm", "mpi", "grpc" or "nccl".

    Example:
        gs.init(backend="mpi")
        assert gs.backend() == "mpi"
    """
    return current().group.connection.backend


def cluster_spec() -> tf.train.ClusterSpec:
    """The addresses of the job's TensorFlow servers. Empty if it has none.

    Example:
        gs.init(servers=True)
        assert gs.cluster_spec().num_tasks("worker") == gs.size()
    """
    return tf.train.ClusterSpec(current().layout.jobs())


def target() -> str:
    """The `target` or `master` for a Session of your own.

    Example:
        with tf.Session(gs.target(), config=gs.session_config()) as sess:
            assert sess.run(gs.allreduce(tf.constant(1), "sum")) == gs.size()
    """
    return current().session_target()


def session_config(config: tf.ConfigProto | None = None) -> tf.ConfigProto:
    """A copy of `config`, with this task's device filters, its GPU and its share of the threads.

    Example:
        config = gs.session_config(tf.ConfigProto(allow_soft_placement=True))
        assert config.allow_soft_placement
    """
    return current().session_config(config)
