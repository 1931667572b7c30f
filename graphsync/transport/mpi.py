"""Workers anywhere, through mpi4py.

Only non-blocking calls are used: a blocking one spins at full CPU and can never be given up.
"""

from __future__ import annotations

import time
from typing import Any, Mapping

import numpy as np

from graphsync.transport.base import LONGEST_PAUSE_SECS, yield_cpu
from graphsync.transport.pairwise import PairwiseTransport
from graphsync.util import arrays

_ROUND, _DATA, _EXIT_STATUS = range(3)
_SPIN_SECS = 0.002


class MpiTransport(PairwiseTransport):
    name = "mpi"
    fuse_bytes = 1 << 17
    chunk_bytes = 1 << 20

    def __init__(self, comm: Any) -> None:
        """`comm` must be for this transport alone."""
        from mpi4py import MPI

        super().__init__(comm.Get_rank(), comm.Get_size())
        self._mpi: Any = MPI
        self._comm = comm
        self._inboxes = [memoryview(bytearray(4 + self.message_bytes)) for _ in range(self.size)]
        self._sends: list[Any] = []
        self._unfinished: list[Any] = []
        self._exit_statuses: dict[int, bytes] = {}
        self._listen()
        # Open MPI connects a pair on first use, and that takes both. An exit status cannot wait for it.
        self.share([np.zeros(1, np.uint8) for _ in range(self.size)])

    def offer(self, message: bytes) -> None:
        framed = len(message).to_bytes(4, "little") + message
        self._inboxes[self.rank][: len(framed)] = framed
        self._sends = [self._comm.Isend(framed, peer, _ROUND) for peer in self.peers]

    def collect(self) -> list[bytes] | None:
        # MPI moves data only while we call it, so our sends must end before we go away.
        if self.absent() or not self._mpi.Request.Testall(self._sends):
            return None
        messages = [bytes(box[4 : 4 + int.from_bytes(box[:4], "little")]) for box in self._inboxes]
        self._listen()
        return messages

    def absent(self) -> list[int]:
        self._mpi.Request.Testsome(self._receives)
        return [peer for peer, request in zip(self.peers, self._receives) if request]

    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        if waited < _SPIN_SECS:
            yield_cpu()
        else:
            time.sleep(min(waited / 32, 0.01, at_most))

    def wake(self) -> None:
        """Pauses are short enough as they are."""

    def announce(self, status: bytes) -> None:
        sends = [self._comm.isend(status, peer, _EXIT_STATUS) for peer in self.peers]
        self._unfinished += sends
        self._mpi.Request.Testall(sends)

    def exit_statuses(self) -> dict[int, bytes]:
        while self._comm.Iprobe(tag=_EXIT_STATUS):
            status = self._mpi.Status()
            status = self._comm.recv(tag=_EXIT_STATUS, status=status)
            self._exit_statuses[status.Get_source()] = status
        return self._exit_statuses

    def swap(self, send: Mapping[int, np.ndarray], receive: Mapping[int, np.ndarray]) -> None:
        comm = self._comm
        requests = [comm.Irecv(arrays.as_bytes(a), p, _DATA) for p, a in receive.items() if a.size]
        requests += [comm.Isend(arrays.as_bytes(a), p, _DATA) for p, a in send.items() if a.size]
        began = time.monotonic()
        try:
            while not self._mpi.Request.Testall(requests):
                waited = time.monotonic() - began
                if waited > _SPIN_SECS:
                    self.watch()
                self.pause(waited)
        except BaseException:
            self._unfinished += requests  # They own buffers that MPI may still write to.
            raise

    def close(self) -> None:
        for request in self._receives:
            if request:
                request.Cancel()
                request.Test()

    def _listen(self) -> None:
        self._receives = [self._comm.Irecv(self._inboxes[p], p, _ROUND) for p in self.peers]
