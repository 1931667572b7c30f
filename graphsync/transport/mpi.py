"""Workers anywhere, through MPI's own collectives. This is the portable side of native/c/mpi.c.

Only non-blocking calls are used: a blocking one spins at full CPU and can never be given up.
"""

from __future__ import annotations

import time
from typing import Any, Sequence

import numpy as np

from graphsync.native import loader, network
from graphsync.transport.base import BITS_BYTES, LONGEST_PAUSE_SECS, Round, Transport, yield_cpu
from graphsync.transport.mpi_peers import Peers
from graphsync.util import arrays

_SPIN_SECS = 0.002
_HEADER_BYTES = BITS_BYTES + 8  # Its last word tells whether any payload follows.
_MOST_BYTES = 1 << 30  # MPI counts in 32 bits.


class MpiTransport(Transport):
    name = "mpi"
    fuse_bytes = 1 << 17

    def __init__(self, comm: Any) -> None:
        """`comm` must be for this transport alone."""
        from mpi4py import MPI

        super().__init__(comm.Get_rank(), comm.Get_size())
        self.comm, self._mpi = comm, MPI
        self.payload_bytes = network.payload_bytes(self.size) - 2
        self._chunk_bytes = network.chunk_bytes(self.size)
        self._scratch = arrays.aligned_bytes(self._chunk_bytes + arrays.ALIGNMENT * self.size)
        self._vector = np.zeros(_HEADER_BYTES + self.size * (self.payload_bytes + 2), np.uint8)
        self._round: Any = None
        self._round_ended = 0.0
        self._peers = Peers(comm)
        self._wait(self._peers.connect())

    # A round is one all-reduce with bitwise or, in which each worker has a place for its payload.

    def offer(self, bits: int, payload: bytes) -> None:
        self._vector.fill(0)
        data = self._vector.data
        data[:BITS_BYTES] = bits.to_bytes(BITS_BYTES, "little")
        if payload:
            data[BITS_BYTES], start = 1, self._place(self.rank)
            data[start : start + 2 + len(payload)] = len(payload).to_bytes(2, "little") + payload
        self._round = self._start_or(self._vector)

    def collect(self) -> Round | None:
        if not self._round.Test():
            return None
        self._round_ended, data, payloads = time.monotonic(), self._vector.data, {}
        if data[BITS_BYTES]:
            for rank in range(self.size):
                start = self._place(rank) + 2
                length = data[start - 2] | data[start - 1] << 8
                if length:
                    payloads[rank] = bytes(data[start : start + length])
        return int.from_bytes(data[:BITS_BYTES], "little"), payloads

    def absent(self) -> list[int]:
        return self.unresponsive()

    def unresponsive(self) -> list[int]:
        return self._peers.unresponsive()

    def is_awaited(self, quiet_secs: float) -> bool:
        """A collective does not show who has entered it, so a waiting worker keeps entering."""
        return time.monotonic() - self._round_ended >= min(quiet_secs / 8, LONGEST_PAUSE_SECS)

    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        if waited < _SPIN_SECS:
            yield_cpu()
        else:
            time.sleep(min(waited / 32, 0.01, at_most))

    def wake(self) -> None:
        """Pauses are short enough as they are."""

    def announce(self, status: bytes, has_failed: bool) -> None:
        self._peers.announce(status, has_failed)

    def exit_statuses(self) -> dict[int, bytes]:
        return self._peers.poll()

    def close(self) -> None:
        if self._round:
            loader.keep_for_ever(self._round, self._vector)

    # Data.

    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        """A reduce-scatter and an all-gather, with the arithmetic done here, in rank order."""
        length, byte = self._chunk_bytes // source.itemsize, self._mpi.BYTE
        for start in range(0, source.size, length):
            chunk, result = source[start : start + length], out[start : start + length]
            shares = arrays.split_evenly(chunk.size, self.size)
            counts = [chunk[share].nbytes for share in shares]
            received = self._scratch[: counts[self.rank] * self.size]
            sent = [arrays.as_bytes(chunk), counts, byte]
            self._wait([self.comm.Ialltoallv(sent, received)], chunk)
            parts = list(received.view(source.dtype).reshape(self.size, -1))
            arrays.combine(parts, op, divisor, result[shares[self.rank]])
            whole = [arrays.as_bytes(result), counts, byte]
            self._wait([self.comm.Iallgatherv(self._mpi.IN_PLACE, whole)], result)

    def share(self, buffers: Sequence[np.ndarray]) -> None:
        ends = np.cumsum([buffer.size for buffer in buffers])
        if ends[-1] > max(1 << 13, 256 * self.size):
            pieces = [
                (buffer[start : start + _MOST_BYTES], root)
                for root, buffer in enumerate(buffers)
                for start in range(0, buffer.size, _MOST_BYTES)
            ]
            self._wait([self.comm.Ibcast(piece, root) for piece, root in pieces], buffers)
        elif ends[-1]:  # Open MPI's Iallgatherv would send each worker a message.
            joined = np.zeros(ends[-1] + -ends[-1] % 8, np.uint8)
            places = np.split(joined, ends)
            places[self.rank][:] = buffers[self.rank]
            self._wait([self._start_or(joined)], joined)
            for peer in self.peers:
                buffers[peer][:] = places[peer]

    def alltoall(self, source: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        if source.shape[1]:
            row = self._mpi.BYTE.Create_contiguous(source.shape[1]).Commit()
            sent, received = rows[self.rank].tolist(), rows[:, self.rank].tolist()
            self._wait(
                [self.comm.Ialltoallv([source, sent, row], [out, received, row])], source, out
            )
            row.Free()

    def _place(self, rank: int) -> int:
        return _HEADER_BYTES + rank * (self.payload_bytes + 2)

    def _start_or(self, vector: np.ndarray) -> Any:
        mpi = self._mpi
        return self.comm.Iallreduce(mpi.IN_PLACE, [vector, mpi.UINT64_T], mpi.BOR)

    def _wait(self, requests: list[Any], *buffers: Any) -> None:
        began = time.monotonic()
        try:
            while not self._mpi.Request.Testall(requests):
                waited = time.monotonic() - began
                if waited > _SPIN_SECS:
                    self.watch()
                self.pause(waited)
        except BaseException:
            loader.keep_for_ever(requests, buffers, self._scratch)
            raise
