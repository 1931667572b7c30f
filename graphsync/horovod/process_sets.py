"""Process sets, which are graphsync's groups with numbers."""

from __future__ import annotations

import itertools
from typing import Any, Iterable

import graphsync as gs
from graphsync.cluster import world
from graphsync.horovod.errors import ArgumentError
from graphsync.runtime import api

groups: dict[int, gs.Group] = {}  # By the numbers of the sets that are registered.


class ProcessSet:
    process_set_id: int | None = None
    ranks: list[int] | None = None
    mpi_comm: Any = None

    def __init__(self, ranks_or_comm: Any) -> None:
        if hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = ranks_or_comm
            return
        given: list[Any] = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else [None]
        if not all(isinstance(rank, int) for rank in given):
            raise ValueError(f"a ProcessSet takes ranks or an mpi4py Comm, not {ranks_or_comm!r}")
        self.ranks = sorted(given)

    def size(self) -> int | None:
        return None if self.process_set_id is None else group_of(self).size()

    def rank(self) -> int | None:
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ArgumentError(str(group_of(self).not_a_member()))
        return group_of(self).rank()

    def included(self) -> bool | None:
        return None if self.ranks is None else gs.rank() in self.ranks

    def __str__(self) -> str:
        fields = f"process_set_id={self.process_set_id}, ranks={self.ranks}"
        return f"ProcessSet({fields}, mpi_comm={self.mpi_comm})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def group_of(process_set: ProcessSet | int | None) -> gs.Group:
    number = getattr(process_set, "process_set_id", process_set or 0)
    if number == 0:
        return api.current().group
    if not isinstance(number, int) or number not in groups:
        raise ArgumentError(
            f"{process_set} has not been registered. Pass it to hvd.init(process_sets=[...]) or "
            "hvd.add_process_set."
        )
    return groups[number]


def start(process_sets: Iterable[ProcessSet]) -> None:
    groups.clear()
    groups[0] = group_of(global_process_set)
    global_process_set.ranks = groups[0].ranks
    taken = {0}
    for process_set in process_sets:
        if not isinstance(process_set, ProcessSet):
            raise ValueError(
                f'process_sets takes a list of ProcessSets, or "dynamic": {process_set!r}'
            )
        if process_set.mpi_comm is not None:  # Each worker may have brought another.
            process_set.ranks = _ranks_of(process_set.mpi_comm)
            for ranks in sorted(set(map(tuple, gs.allgather_object(process_set.ranks)))):
                _register(ranks)
        number = _register(process_set.ranks or ())
        process_set.process_set_id = None if number in taken else number
        taken.add(number)


def _ranks_of(comm: Any) -> list[int]:
    mpi, everyone = world.import_mpi(), gs.allgather_object(world.import_mpi().COMM_WORLD.rank)
    members = mpi.Group.Translate_ranks(comm.group, range(comm.size), mpi.COMM_WORLD.group)
    return sorted(map(everyone.index, members))


def _register(ranks: Iterable[int]) -> int:
    """The set's number: its own if it has one, or else the lowest that is free."""
    known = {tuple(group.ranks): number for number, group in groups.items()}
    if tuple(ranks) not in known:
        known[tuple(ranks)] = next(number for number in itertools.count(1) if number not in groups)
        groups[known[tuple(ranks)]] = gs.group(ranks)
    return known[tuple(ranks)]


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Every worker calls it, with the same ranks."""
    result = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if result.ranks is None:
        raise NotImplementedError("a set made from a communicator must be given to hvd.init")
    if gs.group(result.ranks) in [group_of(0), *groups.values()]:
        raise ValueError(f"{result} is a duplicate of a set that has been registered")
    result.process_set_id = _register(result.ranks)
    return result


def remove_process_set(process_set: ProcessSet) -> bool:
    if not process_set.process_set_id:
        return False
    number, process_set.process_set_id = process_set.process_set_id, None
    return groups.pop(number, None) is not None
