"""Workers anywhere, through their mailboxes. It needs no MPI."""

from __future__ import annotations

import collections
import functools
import threading
from typing import Mapping, Sequence

import numpy as np

from graphsync.cluster.layout import Task
from graphsync.cluster.mailbox import Mailbox
from graphsync.transport import base
from graphsync.transport.base import LONGEST_PAUSE_SECS, Transport
from graphsync.util import arrays


class TcpTransport(Transport):
    """Each worker sends to every other. All must build their transports before any uses one."""

    name = "grpc"  # The backend of the clusters that TensorFlow describes for gRPC.
    fuse_bytes = 1 << 20
    chunk_bytes = 1 << 22

    def __init__(self, mailbox: Mailbox, tasks: Sequence[Task], me: Task, channel: str) -> None:
        """`channel` keeps two transports on one mailbox apart."""
        super().__init__(tasks.index(me), len(tasks))
        # Every worker gets every message, so data rides on messages only in small jobs.
        self.payload_bytes = max(1024, (32 << 10) // self.size)
        self._scratch = arrays.aligned_bytes(self.chunk_bytes + arrays.ALIGNMENT * self.size)
        self._mailbox = mailbox
        self._tasks = tasks
        self._channel = channel
        self._arrival = threading.Event()
        # Rounds and transfers come in the same order everywhere, so they can share one line.
        self._lines: list[collections.deque[bytes]] = [collections.deque() for _ in tasks]
        self._exit_statuses: dict[int, bytes] = {}
        mailbox.on(channel, functools.partial(self._receive, False))
        mailbox.on(channel + "-exit", functools.partial(self._receive, True))

    def offer(self, bits: int, payload: bytes) -> None:
        message = base.frame(bits, payload)
        self._lines[self.rank].append(message)
        for peer in self.peers:
            self._mailbox.send(self._tasks[peer], self._channel, message)

    def collect(self) -> base.Round | None:
        return None if self.absent() else base.merge([line.popleft() for line in self._lines])

    def absent(self) -> list[int]:
        return [peer for peer in self.peers if not self._lines[peer]]

    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        self._arrival.wait(at_most)
        self._arrival.clear()

    def wake(self) -> None:
        self._arrival.set()

    def announce(self, status: bytes, has_failed: bool) -> None:
        for peer in self.peers:
            if peer not in self._exit_statuses:
                self._mailbox.send(self._tasks[peer], self._channel + "-exit", status)

    def exit_statuses(self) -> dict[int, bytes]:
        return dict(self._exit_statuses)

    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        scratch = self._scratch.view(source.dtype)
        length = self.chunk_bytes // source.itemsize
        for start in range(0, source.size, length):
            chunk, result = source[start : start + length], out[start : start + length]
            shares = arrays.split_evenly(chunk.size, self.size)
            mine = shares[self.rank]
            parts = list(scratch[: chunk[mine].size * self.size].reshape(self.size, -1))
            parts[self.rank] = chunk[mine]
            self._swap({p: chunk[shares[p]] for p in self.peers}, {p: parts[p] for p in self.peers})
            arrays.combine(parts, op, divisor, result[mine])
            self._swap(
                dict.fromkeys(self.peers, result[mine]), {p: result[shares[p]] for p in self.peers}
            )

    def share(self, buffers: Sequence[np.ndarray]) -> None:
        for start in range(0, max(buffer.size for buffer in buffers), self.chunk_bytes):
            chunks = [buffer[start : start + self.chunk_bytes] for buffer in buffers]
            self._swap(
                dict.fromkeys(self.peers, chunks[self.rank]), {p: chunks[p] for p in self.peers}
            )

    def alltoall(self, source: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        sent, received = base.blocks(source, rows[self.rank]), base.blocks(out, rows[:, self.rank])
        received[self.rank][:] = sent[self.rank]
        for start in range(0, int(rows.max()) * source.shape[1], self.chunk_bytes):
            span = slice(start, start + self.chunk_bytes)
            self._swap(*({p: parts[p][span] for p in self.peers} for parts in (sent, received)))

    def _swap(self, send: Mapping[int, np.ndarray], receive: Mapping[int, np.ndarray]) -> None:
        # Empty messages are sent too: they keep a root from running ahead and filling memory.
        for peer, array in send.items():
            self._mailbox.send(self._tasks[peer], self._channel, array.tobytes())
        for peer, array in receive.items():
            while not self._lines[peer]:
                self.watch()
                self.pause(0)
            arrays.as_bytes(array).data[:] = self._lines[peer].popleft()

    def _receive(self, is_status: bool, sender: Task, body: bytes) -> None:
        rank = self._tasks.index(sender)
        if is_status:
            self._exit_statuses[rank] = body
        else:
            self._lines[rank].append(body)
        self._arrival.set()
