"""Chooses the transport for a group of workers, and connects it."""

from __future__ import annotations

import ctypes
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.cluster.host import HostInfo
from graphsync.engine.request import ShareObject
from graphsync.native import kernels, loader, network, path
from graphsync.transport import segment, shm
from graphsync.transport.base import Transport
from graphsync.transport.local import LocalTransport
from graphsync.transport.tiered import TieredTransport
from graphsync.util.base_errors import SetupError
from graphsync.util.log import logger


class Connector:
    """Connects one group.

    All tasks use it together: one outside the group, as a ps, has no rank.
    """

    def __init__(
        self,
        rank: int | None,
        infos: Sequence[HostInfo],
        allgather: ShareObject,
        new_transport: Callable[[Sequence[int]], Transport],
        new_comm: Callable[[Sequence[int]], Any] | None,
    ) -> None:
        """`infos` and the results of `allgather` have an item for each member.

        The last two connect some members over the network, and only those call them. `new_comm`
        gives a communicator for the C library, and is None if there can be none.
        """
        self._rank, self._size, self._allgather = rank, len(infos), allgather
        self._new_transport, self._new_comm = new_transport, new_comm
        self._by_host: dict[str, list[int]] = {}
        for worker, info in enumerate(infos):
            self._by_host.setdefault(info.host, []).append(worker)
        self._hosts = list(self._by_host.values())

    @property
    def _neighbours(self) -> list[int]:
        return next((ranks for ranks in self._hosts if self._rank in ranks), [])

    def connect(self, wanted: str, crowded: bool) -> Transport | None:
        """This worker's transport, or None outside the group.

        `wanted` is "auto", "shm" or the network's name. A `crowded` host has too few cores.
        """
        rank, memory = self._rank, None
        if wanted == "shm" and len(self._hosts) > 1:
            names = ", ".join(host.split()[0] for host in self._by_host)
            raise SetupError(
                f'backend="shm" needs all workers on one host, not {names}: use "auto"'
            )
        if self._size == 1:
            return None if rank is None else LocalTransport()
        shares = wanted in ("auto", "shm") and len(self._hosts) < self._size
        if shares:
            memory, problem = self._share_memory(shm.segment_bytes(len(self._neighbours) or 1))
            if problem is not None and wanted == "shm":
                raise SetupError(f'{problem}. Mount a larger one, or use backend="auto".')
            shares = self._is_fine(problem)
        if not shares:
            self._hosts, memory = [[worker] for worker in range(self._size)], None
        host = None
        if memory is not None and rank is not None:
            host = shm.ShmTransport(
                memory, self._neighbours.index(rank), len(self._neighbours), crowded
            )
        if len(self._hosts) == 1:
            self._use_library_on_one_host(host)
            return host
        transport = None if rank is None else self._new_transport(range(self._size))
        if transport is not None and shares:
            leaders = [ranks[0] for ranks in self._hosts]
            among_leaders = self._new_transport(leaders) if rank in leaders else None
            transport = TieredTransport(transport, self._hosts, host, among_leaders)
        self._use_library_between_hosts(transport)
        return transport

    def _use_library_on_one_host(self, host: shm.ShmTransport | None) -> None:
        library: Any  # Only a worker that has no use for it goes on with None.
        library, why = (None, "") if host is None else loader.find()
        if not self._all_can("the C library", None if library else why):
            return
        if host is not None:
            host.use_kernel(library)
        if self._all_can("the C library's ops", library and kernels.obstacle(library)):
            memory, problem = self._share_memory(
                path.memory_bytes(library, self._size) if library else 0
            )
            if self._is_fine(problem) and host is not None and memory is not None:
                host.open_native_path(library, memory)

    def _use_library_between_hosts(self, transport: Transport | None) -> None:
        library: Any  # Only a worker that has no use for it goes on with None.
        library, why = (None, "") if transport is None else loader.find()
        if self._new_comm is None:
            library, why = None, "its MPI does not take calls from several threads"
        if not self._all_can("the C library", None if library else why):
            return
        group = self._new_group(library)
        if transport is not None and group is not None:
            transport.kernel = loader.Kernel(library, group, lambda: transport.watch())
        if self._all_can("the C library's ops", library and kernels.obstacle(library)):
            group = self._new_group(library)
            if transport is not None and transport.kernel is not None and group is not None:
                transport.native_path = path.between_hosts(library, group)

    def _new_group(self, library: ctypes.CDLL) -> loader.Group | None:
        memory = problem = None
        for plan in (network.Plan(self._hosts), network.Plan(self._hosts, is_short_of_memory=True)):
            if len(self._hosts) < self._size:
                memory, problem = self._share_memory(plan.memory_bytes(len(self._neighbours)))
            if problem is None:
                break
        if not self._is_fine(problem) or self._rank is None or self._new_comm is None:
            return None
        everyone, opposites = self._new_comm(range(self._size)), plan.opposites(self._rank)
        among_opposites = self._new_comm(opposites) if opposites else None
        return plan.group(library, self._rank, everyone, among_opposites, memory)

    def _all_can(self, what: str, obstacle: str | None) -> bool:
        obstacles = self._allgather(obstacle)
        if self._rank == 0 and any(obstacles) and not all(obstacles):
            lacking = next(rank for rank, why in enumerate(obstacles) if why)
            message = "graphsync: no worker uses %s, as worker %d cannot: %s"
            logger.warning(message, what, lacking, obstacles[lacking])
        return not any(obstacles)

    def _is_fine(self, problem: str | None) -> bool:
        if problem is not None and self._rank == 0:
            logger.warning("graphsync: %s, so gradients take a slower way", problem)
        return problem is None

    def _share_memory(self, length: int) -> tuple[np.ndarray | None, str | None]:
        """A block for this host's workers, and what went wrong on any host."""
        made = memory = problem = None
        neighbours = self._neighbours
        try:
            if len(neighbours) > 1 and self._rank == neighbours[0]:
                made = segment.create(length)
        except (OSError, AttributeError) as error:  # macOS lacks posix_fallocate, and much else.
            problem = str(error)
        try:
            paths = self._allgather(made and segment.locate(made))
            if len(neighbours) > 1 and paths[neighbours[0]] is not None:
                try:
                    memory = segment.attach(*paths[neighbours[0]])
                except OSError as error:
                    problem = str(error)
            problems = self._allgather(problem)
        finally:
            if made is not None:
                made.close()  # The memory now lasts exactly as long as the workers do.
        first = next((text for text in problems if text is not None), None)
        if first is None:
            return memory, None
        return memory, f"shared memory in {segment.DIRECTORY} is not usable ({first})"
