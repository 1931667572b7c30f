"""Gives the C library MPI's functions and handles, which it finds through mpi4py, and memory."""

from __future__ import annotations

import ctypes
import itertools
from ctypes import c_int64, c_size_t, c_void_p
from typing import Any, Sequence

import numpy as np

from graphsync.native import loader
from graphsync.util import arrays

_FUNCTIONS = ("Iallreduce", "Iallgatherv", "Ialltoallv", "Test")
_SIZES = "rank size host hosts stripes chunk_bytes payload_bytes place".split()
_BUFFERS = ("host_sizes", "sums", "received", "counts", "tags", "votes")
_STAGES, _TAG_WORDS, _VOTE_WORDS = 4, 256, 8  # As in c/graphsync.h.
_MOST_SHARED_BYTES = 24 << 20  # Two of these fit Docker's 64 MB of /dev/shm.
_LEAST_MESSAGE_BYTES = 64 << 10
_EAGER_BYTES = 3584  # MPI sends a message of this size without asking first.
_SPIN_SECS = 0.002


class _Network(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in (*_FUNCTIONS, "in_place")),
        *((name, c_size_t) for name in ("byte", "word", "bitwise_or", "everyone", "opposites")),
        *((name, c_int64) for name in _SIZES),
        *((name, c_void_p) for name in _BUFFERS),
        ("withdrawn", c_size_t * 2),
    ]


def payload_bytes(size: int) -> int:
    """Each worker's room in a round's message."""
    return max(96, _EAGER_BYTES // size // 8 * 8)


def chunk_bytes(hosts: int) -> int:
    """A chunk costs each host two messages for every other, so chunks grow with the job."""
    return 1 << 20 if hosts < 4 else max(4 << 20, hosts * _LEAST_MESSAGE_BYTES)


class Plan:
    """How a reduction is spread over hosts. `hosts` lists the workers of each."""

    def __init__(self, hosts: Sequence[Sequence[int]]) -> None:
        self.hosts, self.chunk_bytes = hosts, chunk_bytes(len(hosts))
        most = max(map(len, hosts))
        if most > 1:
            room = _MOST_SHARED_BYTES // (2 * most + _STAGES)
            self.chunk_bytes = min(self.chunk_bytes, arrays.round_up(room))
        wide_enough = self.chunk_bytes // (len(hosts) * _LEAST_MESSAGE_BYTES)
        self.stripes = max(1, min(wide_enough, *map(len, hosts)))
        self._area_bytes = 2 * self.chunk_bytes + arrays.ALIGNMENT

    def memory_bytes(self, neighbours: int) -> int:
        return neighbours * self._area_bytes + _STAGES * self.chunk_bytes

    def opposites(self, rank: int) -> list[int]:
        """The workers that have this one's stripe, if it has one."""
        place = next(ranks.index(rank) for ranks in self.hosts if rank in ranks)
        return [ranks[place] for ranks in self.hosts] if place < self.stripes else []

    def group(self, everyone: Any, opposites: Any, memory: np.ndarray | None) -> loader.Group:
        """The communicators must be for it alone. A worker alone on its host has no memory."""
        from mpi4py import MPI

        rank, size, hosts, chunk = (
            everyone.Get_rank(),
            everyone.Get_size(),
            self.hosts,
            self.chunk_bytes,
        )
        host = next(number for number, ranks in enumerate(hosts) if rank in ranks)
        neighbours, library = hosts[host], ctypes.CDLL(MPI.__file__)
        if memory is None:
            memory = arrays.aligned_bytes(self.memory_bytes(1))  # Its slots are never touched.
        buffers = [
            np.array(list(map(len, hosts)), np.int64),
            memory[len(neighbours) * self._area_bytes :],
            arrays.aligned_bytes(2 * (chunk + len(hosts) * arrays.ALIGNMENT)),
            np.zeros(_STAGES * 5 * size, np.intc),
            np.zeros(_TAG_WORDS, np.uint64),
            np.zeros(_VOTE_WORDS + size * payload_bytes(size) // 8, np.uint64),
        ]
        loader.keep_for_ever(buffers[-2:])  # A round that this worker has left may never end.
        handles = [MPI.BYTE, MPI.UINT64_T, MPI.BOR, everyone, opposites or MPI.COMM_NULL]
        network = _Network(
            *(ctypes.cast(getattr(library, "MPI_" + name), c_void_p) for name in _FUNCTIONS),
            int(MPI.IN_PLACE),
            *map(MPI._handleof, handles),
            *(rank, size, host, len(hosts), self.stripes, chunk, payload_bytes(size)),
            list(itertools.chain(*hosts)).index(rank),
            *(buffer.ctypes.data for buffer in buffers),
        )
        place = (neighbours.index(rank), len(neighbours))
        group = loader.group(memory, self._area_bytes, chunk, 2 * chunk, *place, _SPIN_SECS)
        group.network = ctypes.addressof(network)
        group.owned += [network, buffers, everyone, opposites]
        return group
