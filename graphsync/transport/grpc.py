"""Workers anywhere, through the queues of their TensorFlow servers. It needs no MPI."""

from __future__ import annotations

import collections
import functools
import threading
from typing import Mapping, Sequence

import numpy as np

from graphsync.cluster.layout import Task
from graphsync.cluster.mailbox import Mailbox
from graphsync.transport.base import LONGEST_PAUSE_SECS
from graphsync.transport.pairwise import PairwiseTransport
from graphsync.util import arrays


class GrpcTransport(PairwiseTransport):
    """Every worker must have built its transport before any of them uses it."""

    name = "grpc"
    fuse_bytes = 1 << 20
    chunk_bytes = 1 << 22

    def __init__(self, mailbox: Mailbox, tasks: Sequence[Task], me: Task, channel: str) -> None:
        """`channel` keeps two transports on one mailbox apart."""
        super().__init__(tasks.index(me), len(tasks))
        self._mailbox = mailbox
        self._tasks = tasks
        self._channel = channel
        self._arrival = threading.Event()
        # Rounds and transfers come in the same order everywhere, so they can share one line.
        self._lines: list[collections.deque[bytes]] = [collections.deque() for _ in tasks]
        self._exit_statuses: dict[int, bytes] = {}
        mailbox.on(channel, functools.partial(self._receive, False))
        mailbox.on(channel + "-exit", functools.partial(self._receive, True))

    def offer(self, message: bytes) -> None:
        self._lines[self.rank].append(message)
        for peer in self.peers:
            self._mailbox.send(self._tasks[peer], self._channel, message)

    def collect(self) -> list[bytes] | None:
        return None if self.absent() else [line.popleft() for line in self._lines]

    def absent(self) -> list[int]:
        return [peer for peer in self.peers if not self._lines[peer]]

    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        self._arrival.wait(at_most)
        self._arrival.clear()

    def wake(self) -> None:
        self._arrival.set()

    def announce(self, status: bytes) -> None:
        for peer in self.peers:
            if peer not in self._exit_statuses:
                self._mailbox.send(self._tasks[peer], self._channel + "-exit", status)

    def exit_statuses(self) -> dict[int, bytes]:
        return dict(self._exit_statuses)

    def swap(self, send: Mapping[int, np.ndarray], receive: Mapping[int, np.ndarray]) -> None:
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
