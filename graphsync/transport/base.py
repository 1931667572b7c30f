"""The interface of a transport."""

from __future__ import annotations

import abc
import ctypes
from typing import Callable, Sequence, Tuple

import numpy as np

from graphsync.native.path import NativePath

# Through ctypes the call releases the GIL, which os.sched_yield does not before Python 3.12.
yield_cpu = ctypes.CDLL(None).sched_yield

Pair = Tuple[np.ndarray, np.ndarray]

NOTHING = np.empty(0, np.uint8)
LONGEST_PAUSE_SECS = 0.1
EXIT_STATUS_BYTES = 3000


class Transport(abc.ABC):
    """Connects `size` workers.

    Workers talk in rounds: each offers one short message and collects everybody's. Between two
    rounds all make the same calls to `allreduce` and `share`, which block. One thread at a time
    uses a transport, but any thread may call `wake`.
    """

    name: str
    message_bytes: int  # The longest message that `offer` takes.
    native_path: NativePath | None = None
    fuse_bytes: int  # Arrays shorter than this are cheaper to reduce joined together.

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != rank]
        # Called now and then while a transfer waits. It raises to end the wait.
        self.watch: Callable[[], None] = lambda: None

    @abc.abstractmethod
    def offer(self, message: bytes) -> None:
        """Enters the next round."""

    @abc.abstractmethod
    def collect(self) -> list[bytes] | None:
        """Ends the round and returns its messages by rank, or None if some are still to come."""

    @abc.abstractmethod
    def absent(self) -> list[int]:
        """The peers that have not entered the round that is open, or would open next."""

    @abc.abstractmethod
    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        """Passes time, between two looks, in a wait that has lasted `waited` seconds."""

    @abc.abstractmethod
    def wake(self) -> None:
        """Cuts a pause short."""

    @abc.abstractmethod
    def announce(self, status: bytes) -> None:
        """Sends how this worker has ended, outside any round. Called once at most."""

    @abc.abstractmethod
    def exit_statuses(self) -> dict[int, bytes]:
        """What the peers have announced so far."""

    @abc.abstractmethod
    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        """Reduces flat arrays with "sum", "min" or "max", then divides. They must not overlap."""

    def allreduce_many(self, pairs: Sequence[Pair], op: str, divisor: int) -> None:
        """Reduces each (source, out). With a native path, the two may be one array."""
        for source, out in pairs:
            self.allreduce(source, out, op, divisor)

    @abc.abstractmethod
    def share(self, buffers: Sequence[np.ndarray]) -> None:
        """Fills `buffers[r]`, flat bytes and perhaps empty, with what worker r has in it."""

    def close(self) -> None:  # noqa: B027
        """Lets go of whatever would keep the process from ending cleanly."""
