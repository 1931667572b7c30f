"""Chooses the transport for a job, and connects it."""

from __future__ import annotations

import os
from typing import Any, Callable, Sequence

from graphsync.cluster.host import Seat
from graphsync.errors import SetupError
from graphsync.log import logger
from graphsync.transport import kernel, segment, shm
from graphsync.transport.base import Transport
from graphsync.transport.local import LocalTransport
from graphsync.transport.tiered import TieredTransport


def connect(
    wanted: str,
    rank: int | None,
    seats: Sequence[Seat],
    crowded: bool,
    allgather: Callable[[Any], list[Any]],
    network: Callable[[Sequence[int]], Transport | None],
) -> Transport | None:
    """All tasks call it together. A ps has no rank, and gets None.

    Args:
        wanted: "auto", "shm", or the name of the network's transport.
        rank: This worker's.
        seats: Every worker's.
        crowded: Whether this host has more tasks than cores.
        allgather: Returns every task's value, workers first.
        network: Connects the given ranks, and returns None in other tasks.
    """
    by_host: dict[str, list[int]] = {}
    for worker, seat in enumerate(seats):
        by_host.setdefault(seat.host, []).append(worker)
    hosts = list(by_host.values())
    if wanted == "shm" and len(hosts) > 1:
        names = ", ".join(host.split()[0] for host in by_host)
        raise SetupError(f'backend="shm" needs all workers on one host, not {names}: use "auto"')
    if len(seats) == 1:
        return None if rank is None else LocalTransport()
    if wanted not in ("auto", "shm") or len(hosts) == len(seats):
        return network(range(len(seats)))

    neighbours = [] if rank is None else by_host[seats[rank].host]
    host, problem = _share_memory(rank, neighbours, crowded, allgather)
    if problem is not None:
        message = f"shared memory in {segment.DIRECTORY} is not usable ({problem})"
        if wanted == "shm":
            raise SetupError(f'{message}. Mount a larger one, or use backend="auto".')
        if rank == 0:
            logger.warning("graphsync: %s, so gradients take a slower way", message)
        return network(range(len(seats)))
    if len(hosts) == 1:
        library, why = kernel.find()
        verdicts = allgather(None if library else why)[: len(seats)]
        if host is not None and not any(verdicts):
            host.use_kernel(library)
        elif rank == 0 and not all(verdicts):
            lacking = next(rank for rank, why in enumerate(verdicts) if why)
            logger.warning(
                "graphsync: no worker uses the C kernel, as worker %d cannot: %s",
                *(lacking, verdicts[lacking]),
            )
        return host
    everyone, leaders = network(range(len(seats))), network([ranks[0] for ranks in hosts])
    return None if everyone is None else TieredTransport(everyone, hosts, host, leaders)


def _share_memory(
    rank: int | None,
    neighbours: Sequence[int],
    crowded: bool,
    allgather: Callable[[Any], list[Any]],
) -> tuple[shm.ShmTransport | None, str | None]:
    """This host's transport, and what went wrong on any host."""
    made = transport = problem = None
    shares = len(neighbours) > 1
    try:
        if shares and rank == neighbours[0]:
            made = segment.create(shm.segment_bytes(len(neighbours)))
    except (OSError, AttributeError) as error:  # macOS lacks posix_fallocate, and much else.
        problem = str(error)
    try:
        paths = allgather(made)
        if shares and rank is not None and paths[neighbours[0]] is not None:
            try:
                memory = segment.attach(paths[neighbours[0]])
                place = neighbours.index(rank)
                transport = shm.ShmTransport(memory, place, len(neighbours), crowded)
            except OSError as error:
                problem = str(error)
        problems = allgather(problem)
    finally:
        if made is not None:
            os.unlink(made)  # The memory now lasts exactly as long as the workers do.
    return transport, next((text for text in problems if text is not None), None)
