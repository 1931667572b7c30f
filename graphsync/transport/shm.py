"""Workers on one host, through shared memory.

Everything is a sequence of steps. In a step each worker writes to its own slot, signals every
peer, waits for every peer's signal and reads the slots. Steps alternate between two sets of
slots: nobody can be two steps ahead, so nothing is overwritten while a peer still reads it.
"""

from __future__ import annotations

import ctypes
import threading
import time
from typing import Sequence

import numpy as np

from graphsync.native import loader, path
from graphsync.transport import base
from graphsync.transport.base import LONGEST_PAUSE_SECS, Transport, yield_cpu
from graphsync.transport.segment import SEMAPHORE_BYTES, Semaphore
from graphsync.util import arrays

_PAGE = 4096
_SPIN_SECS = 0.002
_CROWDED_SPIN_SECS = 0.0002


def _slot_bytes(size: int) -> int:
    """The size of a slot in shared memory.

    Small enough to stay in cache, and for all slots to fit Docker's 64 MB of /dev/shm.
    """
    wanted = 1 << 19 if size == 2 else 1 << 20
    return max(1 << 16, min(wanted, (16 << 20) // size // _PAGE * _PAGE))


def _area_bytes(size: int) -> int:
    """A worker's part: two slots, an exit status, and a cache line for each flag and semaphore."""
    return 2 * _slot_bytes(size) + _PAGE + -(-(size + 4) * SEMAPHORE_BYTES // _PAGE) * _PAGE


def segment_bytes(size: int) -> int:
    return size * _area_bytes(size)


class _Area:
    """One worker's part of the segment."""

    def __init__(self, memory: np.ndarray, size: int) -> None:
        slot = _slot_bytes(size)
        self.slots = (memory[:slot], memory[slot : 2 * slot])
        self.messages = (self.slots[0].data, self.slots[1].data)
        self.exit_status = memory[2 * slot : 2 * slot + _PAGE].data
        cells = memory[2 * slot + _PAGE :].reshape(-1, SEMAPHORE_BYTES)
        self.asleep = cells[1].data  # The first cell is the kernel's.
        self.semaphores = [Semaphore(cell) for cell in cells[2 : size + 4]]
        self.wakeup, self.announced, *self.signal_from = self.semaphores

    def wake(self) -> None:
        if self.asleep[0]:
            self.asleep[0] = 0
            self.wakeup.post()


def _write(view: memoryview, data: bytes) -> None:
    view[: 4 + len(data)] = len(data).to_bytes(4, "little") + data


def _read(view: memoryview) -> bytes:
    return bytes(view[4 : 4 + int.from_bytes(view[:4], "little")])


class ShmTransport(Transport):
    """Every worker must have built its transport before any of them uses it."""

    name = "shm"
    payload_bytes = 30 << 10
    fuse_bytes = 1 << 16

    def __init__(self, memory: np.ndarray, rank: int, size: int, crowded: bool) -> None:
        """`crowded` says that the host has more tasks than cores."""
        super().__init__(rank, size)
        self._areas = [_Area(part, size) for part in memory.reshape(size, -1)]
        self._mine = self._areas[rank]
        for semaphore in self._mine.semaphores:
            semaphore.initialize()
        self._crowded = crowded
        self._spin_secs = _CROWDED_SPIN_SECS if crowded else _SPIN_SECS
        self._slot_bytes = _slot_bytes(size)
        layout = (_area_bytes(size), self._slot_bytes, 2 * self._slot_bytes + _PAGE)
        self._group = loader.group(memory, *layout, rank, size, self._spin_secs)  # It has the side.
        self._absent = self.peers
        self._exit_statuses: dict[int, bytes] = {}
        self._reading_exit_statuses = threading.Lock()

    def use_kernel(self, library: ctypes.CDLL) -> None:
        """All workers of the host must, or none."""
        self.kernel = loader.Kernel(library, self._group, lambda: self.watch())

    def open_native_path(self, library: ctypes.CDLL, memory: np.ndarray) -> None:
        """All workers of the group must, or none."""
        place = (self.rank, self.size)
        self.native_path = path.on_one_host(library, memory, *place, self._spin_secs, self._crowded)

    def offer(self, bits: int, payload: bytes) -> None:
        _write(self._mine.messages[self._group.side], base.frame(bits, payload))
        self._signal()

    def collect(self) -> base.Round | None:
        if self.absent():
            return None
        side = self._next_step()
        return base.merge([_read(area.messages[side]) for area in self._areas])

    def absent(self) -> list[int]:
        signal_from = self._mine.signal_from
        self._absent = [peer for peer in self._absent if not signal_from[peer].take()]
        return self._absent

    def pause(self, waited: float, at_most: float = LONGEST_PAUSE_SECS) -> None:
        if waited < self._spin_secs:
            yield_cpu()
        elif self._mine.asleep[0]:
            self._mine.wakeup.wait(at_most)
        else:
            # The caller looks once more before we sleep, so no signal slips through unheard.
            self._mine.asleep[0] = 1

    def wake(self) -> None:
        self._mine.wake()

    def announce(self, status: bytes, has_failed: bool) -> None:
        _write(self._mine.exit_status, status)
        for _ in self.peers:
            self._mine.announced.post()
        for area in self._areas:
            area.wake()

    def exit_statuses(self) -> dict[int, bytes]:
        with self._reading_exit_statuses:  # The native path's threads look too.
            for peer in self.peers:
                if peer not in self._exit_statuses and self._areas[peer].announced.take():
                    self._exit_statuses[peer] = _read(self._areas[peer].exit_status)
            return dict(self._exit_statuses)

    def allreduce(self, source: np.ndarray, out: np.ndarray | None, op: str, divisor: int) -> None:
        """Reduces `source` over the workers.

        With `out=None` this worker contributes, and skips reading the result.
        """
        if self.size == 2:
            return self._allreduce_in_a_pair(source, out, op, divisor)
        slots = [[area.slots[side].view(source.dtype) for area in self._areas] for side in (0, 1)]
        length = self._slot_bytes // source.itemsize
        for start in range(0, source.size, length):
            chunk = source[start : start + length]
            count = chunk.size
            slots[self._group.side][self.rank][:count] = chunk
            given = slots[self._step()]
            # Each worker reduces one share, so its work does not grow with the number of workers.
            shares = arrays.split_evenly(count, self.size)
            mine = shares[self.rank]
            parts = [slot[mine] for slot in given]
            arrays.combine(parts, op, divisor, slots[self._group.side][self.rank][mine])
            reduced = slots[self._step()]
            if out is not None:
                result = out[start : start + count]
                for slot, share in zip(reduced, shares):
                    result[share] = slot[share]

    def _allreduce_in_a_pair(
        self, source: np.ndarray, out: np.ndarray | None, op: str, divisor: int
    ) -> None:
        """Each writes to the slot that it has just read, whose cache lines its core now holds."""
        side, length = self._group.side, self._slot_bytes // source.itemsize
        slots = [area.slots[side].view(source.dtype) for area in self._areas]
        mine, theirs = slots[self.rank], slots[1 - self.rank]
        for start in range(0, source.size, length):
            chunk = source[start : start + length]
            mine[: chunk.size] = chunk
            self._step()
            if out is not None:
                other = theirs[: chunk.size]
                parts = [chunk, other] if self.rank == 0 else [other, chunk]
                arrays.combine(parts, op, divisor, out[start : start + length])
            mine, theirs = theirs, mine
            self._group.side = side ^ 1  # Whatever comes next must keep off the slots in use.

    def alltoall(self, source: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        sent, received = base.blocks(source, rows[self.rank]), base.blocks(out, rows[:, self.rank])
        received[self.rank][:] = sent[self.rank]
        length = self._slot_bytes // self.size
        for start in range(0, int(rows.max()) * source.shape[1], length):
            for peer in self.peers:
                chunk = sent[peer][start : start + length]
                self._mine.slots[self._group.side][peer * length :][: chunk.size] = chunk
            side = self._step()
            for peer in self.peers:
                chunk = received[peer][start : start + length]
                chunk[:] = self._areas[peer].slots[side][self.rank * length :][: chunk.size]

    def share(self, buffers: Sequence[np.ndarray]) -> None:
        length = self._slot_bytes
        for start in range(0, max(buffer.size for buffer in buffers), length):
            chunks = [buffer[start : start + length] for buffer in buffers]
            self._mine.slots[self._group.side][: chunks[self.rank].size] = chunks[self.rank]
            side = self._step()
            for peer in self.peers:
                chunks[peer][:] = self._areas[peer].slots[side][: chunks[peer].size]

    def _signal(self) -> None:
        for peer in self.peers:
            area = self._areas[peer]
            area.signal_from[self.rank].post()
            area.wake()

    def _next_step(self) -> int:
        self._absent = self.peers
        self._group.side ^= 1
        return self._group.side ^ 1

    def _step(self) -> int:
        """Completes a step, and returns the side that may now be read."""
        self._signal()
        began = time.monotonic()
        while self.absent():
            waited = time.monotonic() - began
            if waited > _SPIN_SECS:
                self.watch()
            self.pause(waited)
        return self._next_step()
