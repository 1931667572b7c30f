"""Chooses the transport for a job, and connects it."""

from __future__ import annotations

import os
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.cluster.host import HostInfo
from graphsync.native import kernels, loader, path
from graphsync.transport import segment, shm
from graphsync.transport.base import Transport
from graphsync.transport.local import LocalTransport
from graphsync.transport.tiered import TieredTransport
from graphsync.util.errors import SetupError
from graphsync.util.log import logger


def connect(
    wanted: str,
    rank: int | None,
    infos: Sequence[HostInfo],
    crowded: bool,
    allgather: Callable[[Any], list[Any]],
    network: Callable[[Sequence[int]], Transport | None],
) -> Transport | None:
    """All tasks call it together. A ps has no rank, and gets None.

    Args:
        wanted: "auto", "shm", or the name of the network's transport.
        rank: This worker's.
        infos: Every worker's.
        crowded: Whether this host has more tasks than cores.
        allgather: Returns every task's value, workers first.
        network: Connects the given ranks, and returns None in other tasks.
    """
    by_host: dict[str, list[int]] = {}
    for worker, info in enumerate(infos):
        by_host.setdefault(info.host, []).append(worker)
    hosts = list(by_host.values())
    if wanted == "shm" and len(hosts) > 1:
        names = ", ".join(host.split()[0] for host in by_host)
        raise SetupError(f'backend="shm" needs all workers on one host, not {names}: use "auto"')
    if len(infos) == 1:
        return None if rank is None else LocalTransport()
    if wanted not in ("auto", "shm") or len(hosts) == len(infos):
        return network(range(len(infos)))

    neighbours = [] if rank is None else by_host[infos[rank].host]
    length = shm.segment_bytes(len(neighbours) or 1)
    memory, problem = _share_memory(rank, neighbours, length, allgather)
    if problem is not None:
        if wanted == "shm":
            raise SetupError(f'{problem}. Mount a larger one, or use backend="auto".')
        _warn_of(problem, rank)
        return network(range(len(infos)))
    host = None
    if memory is not None and rank is not None:
        host = shm.ShmTransport(memory, neighbours.index(rank), len(neighbours), crowded)
    if len(hosts) == 1:
        _speed_up(host, len(infos), allgather)
        return host
    everyone, leaders = network(range(len(infos))), network([ranks[0] for ranks in hosts])
    return None if everyone is None else TieredTransport(everyone, hosts, host, leaders)


def _speed_up(
    host: shm.ShmTransport | None, size: int, allgather: Callable[[Any], list[Any]]
) -> None:
    """Brings in as much of the C library as every worker can use."""
    rank = None if host is None else host.rank

    def all_can(what: str, obstacle: str | None) -> bool:
        obstacles = allgather(obstacle)[:size]
        if rank == 0 and any(obstacles) and not all(obstacles):
            lacking = next(rank for rank, why in enumerate(obstacles) if why)
            message = "graphsync: no worker uses %s, as worker %d cannot: %s"
            logger.warning(message, what, lacking, obstacles[lacking])
        return not any(obstacles)

    library, why = (None, "") if host is None else loader.find()
    if not all_can("the C kernel", None if library else why):
        return
    if host is not None:
        host.use_kernel(library)
    if all_can("the C kernel's ops", library and kernels.obstacle(library)):
        length = path.memory_bytes(library, size) if library else 0
        memory, problem = _share_memory(rank, range(size if host else 0), length, allgather)
        if host is not None and memory is not None and problem is None:
            host.open_native_path(library, memory)
        _warn_of(problem, rank)


def _warn_of(problem: str | None, rank: int | None) -> None:
    if problem is not None and rank == 0:
        logger.warning("graphsync: %s, so gradients take a slower way", problem)


def _share_memory(
    rank: int | None, neighbours: Sequence[int], length: int, allgather: Callable[[Any], list[Any]]
) -> tuple[np.ndarray | None, str | None]:
    """A block for this host's workers, and what went wrong on any host."""
    made = memory = problem = None
    shares = len(neighbours) > 1
    try:
        if shares and rank == neighbours[0]:
            made = segment.create(length)
    except (OSError, AttributeError) as error:  # macOS lacks posix_fallocate, and much else.
        problem = str(error)
    try:
        paths = allgather(made)
        if shares and paths[neighbours[0]] is not None:
            try:
                memory = segment.attach(paths[neighbours[0]])
            except OSError as error:
                problem = str(error)
        problems = allgather(problem)
    finally:
        if made is not None:
            os.unlink(made)  # The memory now lasts exactly as long as the workers do.
    first = next((text for text in problems if text is not None), None)
    if first is None:
        return memory, None
    return memory, f"shared memory in {segment.DIRECTORY} is not usable ({first})"
