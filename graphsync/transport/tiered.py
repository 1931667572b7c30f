"""Workers on several hosts: shared memory inside each, and one worker a host on the network."""

from __future__ import annotations

import itertools
from typing import Sequence

import numpy as np

from graphsync.transport.base import LONGEST_PAUSE_SECS, NOTHING, Round, Transport
from graphsync.transport.shm import ShmTransport
from graphsync.util import arrays

_CHUNK_BYTES = 1 << 21


class TieredTransport(Transport):
    """Rounds, which are short, go straight between all workers. Only data takes the two tiers.

    Its kernel reduces floats, and spreads that work over each host's workers.
    """

    def __init__(
        self,
        everyone: Transport,
        hosts: Sequence[Sequence[int]],
        host: ShmTransport | None,
        leaders: Transport | None,
    ) -> None:
        """`hosts` lists the ranks on each host, the leader first.

        `host` is None for a worker that is alone on its host, and `leaders` for one that does
        not lead.
        """
        super().__init__(everyone.rank, everyone.size)
        self.name = everyone.name
        self.payload_bytes = everyone.payload_bytes
        self.fuse_bytes = everyone.fuse_bytes
        self._everyone, self._hosts, self._host, self._leaders = everyone, hosts, host, leaders
        self._neighbours = next(ranks for ranks in hosts if self.rank in ranks)
        self._partial = arrays.aligned_bytes(_CHUNK_BYTES)
        for tier in (everyone, host, leaders):
            if tier is not None:
                tier.watch = lambda: self.watch()

    def offer(self, bits: int, payload: bytes) -> None:
        self._everyone.offer(bits, payload)

    def collect(self) -> Round | None:
        return self._everyone.collect()

    def absent(self) -> list[int]:
        return self._everyone.absent()

    def is_awaited(self, quiet_secs: float) -> bool:
        return self._everyone.is_awaited(quiet_secs)

    def unresponsive(self) -> list[int]:
        return self._everyone.unresponsive()

    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        self._everyone.pause(waited, at_most)

    def wake(self) -> None:
        self._everyone.wake()

    def announce(self, status: bytes, has_failed: bool) -> None:
        self._everyone.announce(status, has_failed)

    def exit_statuses(self) -> dict[int, bytes]:
        return self._everyone.exit_statuses()

    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        # A host's sum could overflow 16 bits, so those are divided before they leave the host.
        early = divisor if arrays.is_half(source.dtype) else 1
        length = _CHUNK_BYTES // source.itemsize
        for start in range(0, source.size, length):
            chunk, result = source[start : start + length], out[start : start + length]
            partial = self._partial.view(source.dtype)[: chunk.size]
            if self._host is not None:
                self._host.allreduce(chunk, partial if self._leaders else None, op, early)
            elif early > 1:
                arrays.combine([chunk], op, early, partial)
            else:
                partial = chunk
            if self._leaders is not None:
                self._leaders.allreduce(partial, result, op, divisor // early)
            self._spread(arrays.as_bytes(result))

    def combine(self, parts: Sequence[np.ndarray], op: str, divisor: int, out: np.ndarray) -> None:
        early, totals = divisor if arrays.is_half(out.dtype) else 1, []
        for ranks in self._hosts:
            totals.append(np.empty_like(out))
            arrays.combine([parts[rank] for rank in ranks], op, early, totals[-1])
        arrays.combine(totals, op, divisor // early, out)

    def reducescatter(
        self, value: np.ndarray, shares: np.ndarray, op: str, divisor: int, out: np.ndarray
    ) -> None:
        """One worker of each host sends that host's sum of a share, as in c/mpi_shares.c."""
        early = divisor if arrays.is_half(value.dtype) else 1
        flat, total = np.ascontiguousarray(value).reshape(-1), np.empty(value.shape, value.dtype)
        if self._host is not None:
            self._host.allreduce(flat, total.reshape(-1), op, early)
        else:
            arrays.combine([flat], op, early, total.reshape(-1))
        rows = np.zeros((self.size, self.size), np.int64)
        for theirs, ours in itertools.product(self._hosts, repeat=2):
            for place, rank in enumerate(theirs):
                rows[ours[place % len(ours)], rank] = shares[rank]
        source = arrays.as_rows(total)[np.repeat(rows[self.rank] > 0, shares)]
        received = np.empty((rows[:, self.rank].sum(), source.shape[1]), np.uint8)
        self.alltoall(source, received, rows)
        if out.size:
            parts = dict(zip(np.flatnonzero(rows[:, self.rank]), received.reshape(-1, out.nbytes)))
            by_host = [parts[r].view(out.dtype) for each in self._hosts for r in each if r in parts]
            arrays.combine(by_host, op, divisor // early, out)

    def alltoall(self, source: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        self._everyone.alltoall(source, out, rows)

    def share(self, buffers: Sequence[np.ndarray]) -> None:
        if sum(buffer.size for buffer in buffers) < self.fuse_bytes:
            return self._everyone.share(buffers)
        if self._host is not None:
            self._host.share([buffers[rank] for rank in self._neighbours])
        if self._leaders is not None:
            for local_rank in range(max(map(len, self._hosts))):
                self._leaders.share(
                    [
                        buffers[ranks[local_rank]] if local_rank < len(ranks) else NOTHING
                        for ranks in self._hosts
                    ]
                )
        for rank, buffer in enumerate(buffers):
            if rank not in self._neighbours:
                self._spread(buffer)

    def close(self) -> None:
        self._everyone.close()
        if self._leaders is not None:
            self._leaders.close()

    def _spread(self, buffer: np.ndarray) -> None:
        """Copies the leader's buffer to the others on its host."""
        if self._host is not None:
            self._host.share([buffer, *[NOTHING] * (self._host.size - 1)])
