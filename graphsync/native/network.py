"""Gives the C library the functions and handles that reach other hosts, and memory."""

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
_BUFFERS = ("host_sizes", "members", "sums", "received", "counts", "tags", "votes")
_STAGES, _TAG_WORDS, _VOTE_WORDS = 4, 256, 8  # As in c/graphsync.h.
_USUAL_SHARED_BYTES = 24 << 20  # Two of these fit Docker's 64 MB of /dev/shm.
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


class _Sockets(ctypes.Structure):
    _fields_ = [("rank", c_int64), ("size", c_int64), ("sockets", c_void_p), ("first", c_void_p)]


def _through_mpi(library: ctypes.CDLL, comms: Sequence[Any]) -> tuple[list[Any], Any]:
    """The first fields of a `_Network`, which are found through mpi4py; and what they need."""
    from mpi4py import MPI

    handles = [MPI.BYTE, MPI.UINT64_T, MPI.BOR, *(comm or MPI.COMM_NULL for comm in comms)]
    functions = _functions(ctypes.CDLL(MPI.__file__), "MPI_")
    return [*functions, int(MPI.IN_PLACE), *map(MPI._handleof, handles)], comms


def _through_sockets(library: ctypes.CDLL, comms: Sequence[Any]) -> tuple[list[Any], Any]:
    """A communicator is a list with a connection to each member, and None for this one."""
    lists = [comm or [None] for comm in comms]
    numbers = [np.array([s.fileno() if s else -1 for s in each], np.intc) for each in lists]
    made = [_Sockets(e.index(None), len(e), n.ctypes.data) for e, n in zip(lists, numbers)]
    functions = _functions(library, "graphsync_sockets_")
    return [*functions, None, 0, 0, 0, *map(ctypes.addressof, made)], (comms, numbers, made)


def _functions(library: ctypes.CDLL, prefix: str) -> list[c_void_p]:
    return [ctypes.cast(getattr(library, prefix + name), c_void_p) for name in _FUNCTIONS]


def payload_bytes(size: int) -> int:
    """Each worker's room in a round's message."""
    return max(96, _EAGER_BYTES // size // 8 * 8)


def chunk_bytes(hosts: int) -> int:
    """A chunk costs each host two messages for every other, so chunks grow with the job."""
    return 1 << 20 if hosts < 4 else max(4 << 20, hosts * _LEAST_MESSAGE_BYTES)


def least_bucket_bytes(hosts: int) -> int:
    """The smallest bucket that is worth sending across so many hosts.

    Below it, latency would outweigh the bytes. A bucket is cut into equal chunks.
    """
    return 2 * (hosts - 1) * _LEAST_MESSAGE_BYTES


class Plan:
    """How a reduction is spread over hosts. `hosts` lists the workers of each."""

    def __init__(self, hosts: Sequence[Sequence[int]], is_short_of_memory: bool = False) -> None:
        self.hosts, self.chunk_bytes = hosts, chunk_bytes(len(hosts))
        most = max(map(len, hosts))
        if most > 1:
            room = arrays.round_up(_USUAL_SHARED_BYTES // (2 * most + _STAGES))
            least = 0 if is_short_of_memory else len(hosts) * _LEAST_MESSAGE_BYTES
            self.chunk_bytes = min(self.chunk_bytes, max(room, least))
        wide_enough = self.chunk_bytes // (len(hosts) * _LEAST_MESSAGE_BYTES)
        self.stripes = max(1, min(wide_enough, *map(len, hosts)))
        self._area_bytes = 2 * self.chunk_bytes + arrays.ALIGNMENT

    def memory_bytes(self, neighbours: int) -> int:
        return neighbours * self._area_bytes + _STAGES * self.chunk_bytes

    def opposites(self, rank: int) -> list[int]:
        """The workers that have this one's stripe, if it has one."""
        place = next(ranks.index(rank) for ranks in self.hosts if rank in ranks)
        return [ranks[place] for ranks in self.hosts] if place < self.stripes else []

    def group(
        self,
        library: ctypes.CDLL,
        rank: int,
        everyone: Any,
        opposites: Any,
        memory: np.ndarray | None,
    ) -> loader.Group:
        """The communicators must be for it alone. A worker alone on its host has no memory."""
        hosts, chunk, members = self.hosts, self.chunk_bytes, list(itertools.chain(*self.hosts))
        host = next(number for number, ranks in enumerate(hosts) if rank in ranks)
        neighbours, size = hosts[host], len(members)
        if memory is None:
            memory = arrays.aligned_bytes(self.memory_bytes(1))  # Its slots are never touched.
        buffers = [
            np.array(list(map(len, hosts)), np.int64),
            np.array(members, np.int64),
            memory[len(neighbours) * self._area_bytes :],
            arrays.aligned_bytes(2 * (chunk + len(hosts) * arrays.ALIGNMENT)),
            np.zeros(_STAGES * 5 * size, np.intc),
            np.zeros(_TAG_WORDS, np.uint64),
            np.zeros(_VOTE_WORDS + size * payload_bytes(size) // 8, np.uint64),
        ]
        loader.keep_for_ever(buffers[-2:])  # A round that this worker has left may never end.
        connect = _through_sockets if isinstance(everyone, list) else _through_mpi
        fields, owned = connect(library, [everyone, opposites])
        network = _Network(
            *fields,
            *(rank, size, host, len(hosts), self.stripes, chunk, payload_bytes(size)),
            members.index(rank),
            *(buffer.ctypes.data for buffer in buffers),
        )
        place = (neighbours.index(rank), len(neighbours))
        group = loader.group(memory, self._area_bytes, chunk, 2 * chunk, *place, _SPIN_SECS)
        group.network = ctypes.addressof(network)
        group.owned += [network, buffers, owned]
        return group
