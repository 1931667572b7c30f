"""The interface of a transport."""

from __future__ import annotations

import abc
import ctypes
import itertools
from typing import Callable, Dict, Sequence, Tuple

import numpy as np

from graphsync.native import loader
from graphsync.native.path import NativePath
from graphsync.util import arrays

# Through ctypes the call releases the GIL, which os.sched_yield does not before Python 3.12.
yield_cpu = ctypes.CDLL(None).sched_yield

Pair = Tuple[np.ndarray, np.ndarray]
Round = Tuple[int, Dict[int, bytes]]  # The bits that any worker has set, and the payloads by rank.

NOTHING = np.empty(0, np.uint8)
LONGEST_PAUSE_SECS = 0.1
EXIT_STATUS_BYTES = 3000
BITS_BYTES = 264


class Transport(abc.ABC):
    """Connects `size` workers.

    Workers talk in rounds, to which each brings a vector of bits and perhaps a short payload.
    Between two rounds all make the same calls that move data, and those block. One thread at a time
    uses a transport, but any thread may call `wake`, `exit_statuses` and `unresponsive`.
    """

    name: str
    payload_bytes: int  # The longest payload that `offer` takes.
    fuse_bytes: int  # Arrays shorter than this are cheaper to reduce joined together.
    kernel: loader.Kernel | None = None  # It reduces floats. All workers have one, or none.
    native_path: NativePath | None = None  # Likewise.

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != rank]
        # Called now and then while a transfer waits. It raises to end the wait.
        self.watch: Callable[[], None] = lambda: None

    @abc.abstractmethod
    def offer(self, bits: int, payload: bytes) -> None:
        """Enters the next round."""

    @abc.abstractmethod
    def collect(self) -> Round | None:
        """Ends the round, unless some worker is still to come."""

    @abc.abstractmethod
    def absent(self) -> list[int]:
        """The peers that have not entered the round that is open, or would open next."""

    def is_awaited(self, quiet_secs: float) -> bool:
        """Whether a peer may be in the next round, when the last news is that old."""
        return len(self.absent()) < self.size - 1

    def unresponsive(self) -> list[int]:
        """The peers that hold up a transfer, if that can be told. It may take a second."""
        return []

    @abc.abstractmethod
    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        """Passes time, between two looks, in a wait that has lasted `waited` seconds."""

    @abc.abstractmethod
    def wake(self) -> None:
        """Cuts a pause short."""

    @abc.abstractmethod
    def announce(self, status: bytes, has_failed: bool) -> None:
        """Sends how this worker has ended, outside any round. Called once at most."""

    @abc.abstractmethod
    def exit_statuses(self) -> dict[int, bytes]:
        """What the peers have announced so far: at least one failure and one finish, if any."""

    @abc.abstractmethod
    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        """Reduces flat arrays with one of `arrays.OPS`, then divides. They must not overlap."""

    def allreduce_many(self, pairs: Sequence[Pair], op: str, divisor: int) -> None:
        """Reduces each (source, out). With a kernel, the two may be one array of floats."""
        for by_numpy, some in itertools.groupby(pairs, lambda p: not loader.type_code(p[0].dtype)):
            if self.kernel is None or by_numpy:
                for source, out in some:
                    self.allreduce(source, out, op, divisor)
            else:
                self.kernel.reduce(list(some), op, divisor)

    def combine(self, parts: Sequence[np.ndarray], op: str, divisor: int, out: np.ndarray) -> None:
        """Reduces each worker's array here, to the same bits as `allreduce`."""
        arrays.combine(parts, op, divisor, out)

    def reducescatter(
        self, value: np.ndarray, shares: np.ndarray, op: str, divisor: int, out: np.ndarray
    ) -> None:
        """Reduces `value` and scatters its rows.

        Worker i gets the next `shares[i]` rows, reduced, in the flat array `out`.
        """
        source = arrays.as_rows(value)
        received = np.empty((self.size * shares[self.rank], source.shape[1]), np.uint8)
        self.alltoall(source, received, np.broadcast_to(shares, (self.size, self.size)))
        if out.size:
            arrays.combine(list(received.reshape(self.size, -1).view(out.dtype)), op, divisor, out)

    @abc.abstractmethod
    def alltoall(self, source: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        """Exchanges rows between all workers. `source` and `out` are tables of bytes.

        Worker i gives its next `rows[i, j]` rows to worker j.
        """

    @abc.abstractmethod
    def share(self, buffers: Sequence[np.ndarray]) -> None:
        """Fills `buffers[r]`, flat bytes and perhaps empty, with what worker r has in it."""

    def close(self) -> None:  # noqa: B027
        """Lets go of whatever would keep the process from ending cleanly."""


def frame(bits: int, payload: bytes) -> bytes:
    """One worker's message in a round, for a transport that gives every message to all."""
    return bits.to_bytes(BITS_BYTES, "little") + payload


def merge(messages: Sequence[bytes]) -> Round:
    bits = 0
    for message in messages:
        bits |= int.from_bytes(message[:BITS_BYTES], "little")
    return bits, {r: m[BITS_BYTES:] for r, m in enumerate(messages) if len(m) > BITS_BYTES}


def blocks(table: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Cuts a table of bytes into flat parts with these numbers of rows."""
    return [part.reshape(-1) for part in np.split(table, np.cumsum(rows)[:-1])]
