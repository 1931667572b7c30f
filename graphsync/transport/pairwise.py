"""Collectives made of messages between pairs of workers, for the MPI and gRPC transports."""

from __future__ import annotations

import abc
from typing import Mapping, Sequence

import numpy as np

from graphsync.transport.base import Transport
from graphsync.util import arrays


class PairwiseTransport(Transport):
    """Adds in rank order, as shared memory does, so both give the same bits.

    MPI's own Allreduce promises no such thing, and lacks 16-bit floats.
    """

    chunk_bytes: int

    @abc.abstractmethod
    def swap(self, send: Mapping[int, np.ndarray], receive: Mapping[int, np.ndarray]) -> None:
        """Sends one flat array to each peer and fills one from each. Any may be empty."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        # Every worker gets every message, so data rides on messages only in small jobs.
        self.message_bytes = max(2048, (64 << 10) // size)
        self._scratch = arrays.aligned_bytes(self.chunk_bytes + arrays.ALIGNMENT * size)

    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        scratch = self._scratch.view(source.dtype)
        length = self.chunk_bytes // source.itemsize
        for start in range(0, source.size, length):
            chunk, result = source[start : start + length], out[start : start + length]
            shares = arrays.split_evenly(chunk.size, self.size)
            mine = shares[self.rank]
            parts = list(scratch[: chunk[mine].size * self.size].reshape(self.size, -1))
            parts[self.rank] = chunk[mine]
            self.swap({p: chunk[shares[p]] for p in self.peers}, {p: parts[p] for p in self.peers})
            arrays.combine(parts, op, divisor, result[mine])
            self.swap(
                dict.fromkeys(self.peers, result[mine]), {p: result[shares[p]] for p in self.peers}
            )

    def share(self, buffers: Sequence[np.ndarray]) -> None:
        for start in range(0, max(buffer.size for buffer in buffers), self.chunk_bytes):
            chunks = [buffer[start : start + self.chunk_bytes] for buffer in buffers]
            self.swap(
                dict.fromkeys(self.peers, chunks[self.rank]), {p: chunks[p] for p in self.peers}
            )
