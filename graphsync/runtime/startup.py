"""Finds out which job this process belongs to, and connects it to the other tasks."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from typing import Any, Callable, NamedTuple, Sequence

from graphsync.cluster import addresses, description, gpus, host, keys, launcher, world
from graphsync.cluster.layout import Layout
from graphsync.cluster.mailbox import Mailbox
from graphsync.cluster.options import Options
from graphsync.cluster.queues import QueueCloser
from graphsync.engine import gpu, reports, timeline
from graphsync.engine.engine import Engine
from graphsync.engine.request import ShareObject
from graphsync.engine.stalls import Stalls
from graphsync.process.exits import ExitWatch
from graphsync.process.liveness import LivenessMonitor
from graphsync.runtime import gpu_kernels, script_servers, transports
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job
from graphsync.runtime.tracing import Tracing
from graphsync.transport import cuda, libnccl
from graphsync.transport.base import Transport
from graphsync.transport.mpi import MpiTransport
from graphsync.transport.tcp import TcpTransport
from graphsync.util import errors, threads
from graphsync.util.deadline import Deadline
from graphsync.util.log import logger


class _Handshake(NamedTuple):
    info: host.HostInfo
    settings: str
    interfaces: list[addresses.Interface]


def join(options: Options, key: keys.Key | None = None) -> Job:
    """Joins the job that the options and the environment describe.

    `key` is for a cluster whose tasks have been handed one.
    """
    job = Job(options)
    inherited = launcher.environment_is_claimed()
    found = described = None
    if options.cluster is not None:
        described = description.from_arguments(
            options.cluster, options.job_name, options.task_index
        )
    elif options.comm is not None:
        job.launched = True
    elif not inherited:
        found = launcher.find_launcher()
        if found is None or found.yields_to_tf_config:
            described = description.from_tf_config(os.environ.get("TF_CONFIG", ""))
        job.launched = found is not None and described is None
        if not (job.launched or described or options.backend == "local"):
            launcher.refuse_other_clusters()

    if job.launched:
        _join_mpi(job, found)
    elif described is not None:
        _join_cluster(job, described, key)
    else:
        _join_alone(job)
    if not job.is_alone:
        launcher.claim_environment()
        host.keep_freed_memory()
    if job.layout.me in job.layout.tasks and (job.layout.ps or options.servers):
        job.task_server.runs_sessions = True
    if job.layout.me in job.layout.tasks and job.layout.addresses:
        script_servers.stand_in_for(job)
    job.joined = True
    return job


def _join_alone(job: Job) -> None:
    if job.options.wanted_ps:
        logger.warning("graphsync: this process runs alone, so num_ps is ignored")
    _refuse_backend(job, "mpi", "no MPI launcher started this process")
    _refuse_backend(job, "grpc", "this process is in no cluster")
    _connect(job, [host.my_host_info()], lambda value: [value])


def _join_mpi(job: Job, found: launcher.Launcher | None) -> None:
    options = job.options
    ExitWatch(job.on_script_failure, job.on_exit)
    job.world = ranks = world.World(options.comm, found, options.timeout_secs)
    ranks.before_finalize(job.on_mpi_finalize)
    described = None
    if found is not None:
        described = description.among_ranks(
            ranks.allgather(os.environ.get("TF_CONFIG", "")), ranks.rank
        )
    if described is not None:
        _check_num_ps(job, described)
        is_member = described.me in described.tasks
        ranks.renumber(described.tasks.index(described.me) if is_member else None)
        if not is_member:
            return job.take_place(described, [])
    handshakes = _shake_hands(job, ranks.allgather)
    num_ps = len(described.ps) if described else options.wanted_ps or 0
    if num_ps >= ranks.size:
        raise errors.SetupError(
            f"num_ps={num_ps} leaves no worker among {ranks.size} process(es). "
            f"The ps tasks count too: use mpirun -n {num_ps + 1} or more."
        )
    if ranks.rank == 0 and host.is_pinned_to_one_core(handshakes[0].info):
        logger.warning(
            "graphsync: the launcher has pinned each rank to one core, so TensorFlow cannot "
            "use the others. Add --bind-to none to mpirun (--cpu-bind=none to srun)."
        )
    infos = [handshake.info for handshake in handshakes]
    job.take_place(described or Layout.numbered(ranks.rank, ranks.size, num_ps), infos)
    if num_ps or options.servers or options.backend == "grpc":
        if described is None:
            interfaces = {handshake.info.host: handshake.interfaces for handshake in handshakes}
            address = addresses.choose_address(infos[ranks.rank].host, interfaces)
            everyone = ranks.allgather(f"{address}:{job.task_server.reserve_port()}")
            job.layout.addresses = dict(zip(job.layout.tasks, everyone))
        _listen(job, ranks.allgather(keys.new())[0])
    _connect(job, infos, ranks.allgather)


def _check_num_ps(job: Job, layout: Layout) -> None:
    wanted_ps = job.options.wanted_ps
    if wanted_ps not in (None, len(layout.ps)):
        raise errors.SetupError(
            f"num_ps={wanted_ps}, but the cluster lists {len(layout.ps)} ps task(s). "
            "Leave num_ps out, or make the two agree."
        )


def _join_cluster(job: Job, layout: Layout, key: keys.Key | None) -> None:
    _check_num_ps(job, layout)
    _refuse_backend(job, "mpi", "the cluster was not started by an MPI launcher")
    mine = host.my_host_info()
    # The server's threads and GPU are fixed before the tasks can talk, so addresses must tell
    # who shares this host.
    infos = [mine._replace(host=layout.host_of(task)) for task in layout.tasks]
    job.take_place(layout, infos)
    if layout.me not in layout.tasks:  # An evaluator.
        if layout.me in layout.addresses:
            # It listens only to tell the servers which Sessions on its host are the owner's.
            with contextlib.suppress(errors.SetupError):
                job.task_server.listen(Mailbox(layout, keys.find(layout), job.on_thread_failure))
        return
    key = key or keys.find(layout)
    ExitWatch(job.on_script_failure, job.on_exit)
    liveness = _listen(job, key)
    _connect(
        job,
        [handshake.info for handshake in _shake_hands(job, liveness.allgather)],
        liveness.allgather,
    )


def _refuse_backend(job: Job, name: str, reason: str) -> None:
    if job.options.backend == name:
        raise errors.SetupError(f'backend="{name}" cannot run: {reason}. Use backend="auto".')


def _shake_hands(job: Job, allgather: ShareObject) -> list[_Handshake]:
    options = job.options
    settings = f"backend={options.backend!r}"
    if job.launched:
        settings += f", num_ps={options.wanted_ps or 0}, servers={bool(options.servers)}"
    handshakes = allgather(_Handshake(host.my_host_info(), settings, addresses.my_interfaces()))
    if any(handshake.settings != settings for handshake in handshakes):
        sides = reports.sides([handshake.settings for handshake in handshakes]).replace(
            "worker", "rank"
        )
        raise errors.SetupError(f"every task must call init() alike, but:\n{sides}")
    return handshakes


def _listen(job: Job, key: keys.Key) -> LivenessMonitor:
    job.mailbox = Mailbox(job.layout, key, job.on_thread_failure)
    job.mailbox.on("stop", lambda _, reason: job.hear_of_stop(reason))
    job.liveness = LivenessMonitor(
        job.layout, job.mailbox, job.options.timeout_secs, job.on_peer_failure
    )
    if job.layout.me == job.layout.state_server:
        job.queues = QueueCloser(job.layout, job.mailbox, job.task_server.target)
        job.liveness.on_workers_done.append(job.queues.close_all)
    job.mailbox.open()
    job.task_server.listen(job.mailbox)
    if job.layout.ps or job.options.servers:
        job.task_server.target()
    watch = functools.partial(job.liveness.watch, for_deaths=not job.launched)
    threads.start("liveness", watch, job.on_thread_failure)
    return job.liveness


def _connect(job: Job, infos: Sequence[host.HostInfo], allgather: ShareObject) -> None:
    options, layout, size = job.options, job.layout, job.group.size()
    job.infos = infos
    job.task_server.place_among(infos)
    if size > 1:
        _refuse_backend(job, "local", f"the job has {size} workers")
    transport = _connect_group(job, job.group, allgather, "job")
    if transport is not None:
        job.start_engine(job.group, transport)
    path = timeline.wanted_path() if layout.rank == 0 and size > 1 else None
    carrier, path = allgather((transport and transport.name, path))[0]  # Also: all are ready.
    if path is not None:
        job.tracing = Tracing(path, layout, job.group.engine if transport else None, job.mailbox)
        allgather(None)
    job.group.connection.host_backend = carrier
    if options.backend in ("auto", "nccl"):
        _prepare_nccl(job, infos[:size], allgather)
    if layout.rank == 0 and size == 1 and options.backend not in ("auto", "host", "local"):
        logger.warning('graphsync: with one worker, backend="%s" is unused', options.backend)


def add_group(job: Job, ranks: Sequence[int], allgather: ShareObject) -> Group:
    """Connects a new group. All workers call it together, those outside the group too."""
    group, router = (
        Group(ranks, job.layout, job.task_server, job.group),
        job.group.connection.gpu_router,
    )
    secs = job.options.deadlock_secs
    if job.group.job_wide.stalls is None and secs is not None:
        transport = _connect_group(job, job.group, allgather, "stalls")
        assert transport is not None
        engine = Engine(transport, job.members(job.group), None, None)
        job.group.job_wide.stalls = Stalls(
            engine, lambda: [g.engine for g in job.group.own_groups()], secs
        )
    transport = _connect_group(job, group, allgather, f"group-{len(job.group.job_wide.subgroups)}")
    if transport is not None:
        job.start_engine(group, transport)
    if router is not None and group.included() and group.size() > 1:
        group.connection.gpu_router = router.like(group.engine)
    job.group.job_wide.subgroups[tuple(ranks)] = group
    allgather(None)  # Nobody may use a transport before all have built theirs.
    return group


def _connect_group(
    job: Job, group: Group, allgather: ShareObject, channel: str
) -> Transport | None:
    ranks, layout, backend = group.ranks, job.layout, job.options.backend

    def in_job(function: Callable[[list[int]], Any]) -> Callable[[Sequence[int]], Any]:
        return lambda places: function([ranks[place] for place in places])

    def among_members(value: Any) -> list[Any]:
        return list(map(allgather(value).__getitem__, ranks))

    new_comm: Any = functools.partial(_sockets, job)
    if job.world is not None and _uses_mpi(job):
        new_comm = job.world.new_comm if job.world.allows_calls_at_once else None
    connector = transports.Connector(
        group.place,
        [job.infos[rank] for rank in ranks],
        among_members,
        in_job(functools.partial(_network, job, f"{channel}-{len(ranks)}")),
        new_comm and in_job(new_comm),
    )
    crowded = host.is_crowded(job.infos[layout.tasks.index(layout.me)].host, job.infos)
    return connector.connect("auto" if backend in ("host", "nccl") else backend, crowded)


def _prepare_nccl(job: Job, infos: Sequence[host.HostInfo], allgather: ShareObject) -> None:
    """Finds out whether NCCL may be used.

    It connects at the first step, when the GPUs are known.
    """
    options, views, hosts = job.options, [s.gpus for s in infos], [s.host for s in infos]
    obstacle = gpus.lack(views, hosts)
    if obstacle is None and job.group.size() > 1:
        versions = allgather(job.layout.rank is not None and _nccl_version())[: job.group.size()]
        obstacle = next(
            (f"on worker {r}, {v}" for r, v in enumerate(versions) if isinstance(v, str)), None
        )
    expected = obstacle or gpus.sharing_by_default(views, hosts)
    if expected and options.backend == "nccl":
        raise errors.SetupError(gpu.refusal(expected))
    if job.group.size() == 1:
        return
    job.group.connection.obstacle_at_start = expected
    if obstacle is None and job.layout.rank is not None:
        addresses.tell_nccl()
        limits = list(filter(None, [options.deadlock_secs, options.timeout_secs]))
        job.group.connection.gpu_router = gpu.GpuRouter(
            job.group.engine,
            version=min(versions),
            is_required=options.backend == "nccl",
            obstacle=expected,
            timeout_secs=options.timeout_secs,
            stall_secs=min(limits, default=None),
        )
    elif obstacle and job.layout.rank == 0 and any(views):
        gpu.warn_of_host(obstacle)


def _nccl_version() -> tuple[int, ...] | str:
    """NCCL's version, or else why this worker cannot use NCCL."""
    try:
        return gpu_kernels.obstacle() or libnccl.version()
    except cuda.GpuError as error:
        return str(error)


def _uses_mpi(job: Job) -> bool:
    return job.world is not None and job.options.backend != "grpc"


def _sockets(job: Job, ranks: Sequence[int]) -> Sequence[socket.socket | None]:
    assert job.mailbox is not None
    deadline = Deadline(job.options.timeout_secs)

    def tick() -> None:
        job.check()
        deadline.check("the other workers to connect")

    return job.mailbox.open_streams([job.layout.workers[rank] for rank in ranks], tick)


def _network(job: Job, channel: str, ranks: Sequence[int]) -> Transport:
    layout = job.layout
    if job.world is not None and _uses_mpi(job):
        # Each group has a thread of its own.
        if not (job.world.allows_calls_at_once if job.joined else job.world.allows_threads):
            raise errors.SetupError(
                "the MPI transport calls MPI from several threads, but MPI was started "
                "without support for that. Call graphsync.init() before importing mpi4py.MPI, "
                'or set mpi4py.rc.thread_level = "multiple".'
            )
        return MpiTransport(job.world.new_comm(ranks))
    assert job.mailbox is not None
    tasks = [layout.workers[rank] for rank in ranks]
    return TcpTransport(job.mailbox, tasks, layout.me, f"{channel}-{len(ranks)}")
