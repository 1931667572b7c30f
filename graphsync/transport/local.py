"""The transport of a job with one worker."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from graphsync.transport.base import Round, Transport


class LocalTransport(Transport):
    name = "local"
    payload_bytes = 1 << 15
    fuse_bytes = 0

    def __init__(self) -> None:
        super().__init__(0, 1)

    def offer(self, bits: int, payload: bytes) -> None:
        self._round = bits, {0: payload} if payload else {}

    def collect(self) -> Round:
        return self._round

    def absent(self) -> list[int]:
        return []

    def pause(self, waited: float, at_most: float = 0) -> None:
        """Returns at once, as there is nobody to wait for."""

    def wake(self) -> None:
        """Does nothing, as `pause` never waits."""

    def announce(self, status: bytes, has_failed: bool) -> None:
        """Does nothing, as there is nobody to tell."""

    def exit_statuses(self) -> dict[int, bytes]:
        return {}

    def allreduce(self, source: np.ndarray, out: np.ndarray, op: str, divisor: int) -> None:
        out[:] = source

    def alltoall(self, source: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        out[:] = source

    def share(self, buffers: Sequence[np.ndarray]) -> None:
        """The only buffer is our own."""
