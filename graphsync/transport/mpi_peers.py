"""What MPI's collectives cannot tell: that a worker has ended, and who holds the others up.

Neither costs a message while all is well, or gives a worker a connection to every other.
"""

from __future__ import annotations

import threading
import time
from typing import Any

_CONNECT, _MESSAGE = range(2)
_ROLL_CALLERS = (0, 1)  # Two, as one of them may be the worker who is missing.
_POLL_SECS = 0.005


class Peers:
    """A worker reads its messages only while it waits. So one that is silent is not waiting."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm, self._mpi, self._lock = comm, MPI, threading.Lock()
        self._rank, self._size = rank, size = comm.Get_rank(), comm.Get_size()
        # An exit status spreads from neighbour to neighbour, and reaches all in log2(N) steps.
        distances = [1 << power for power in range((size - 1).bit_length())]
        self._neighbours = {(rank + sign * step) % size for step in distances for sign in (1, -1)}
        self._sends: list[Any] = []
        self._statuses: dict[int, bytes] = {}
        self._passed_on: set[bool] = set()  # Whether a failure has been, and whether a finish has.
        self._call_secs = 0.4 + size / 200
        self._call_ends = 0.0
        self._askers: set[int] = set()
        self._silent: set[int] = set()
        self._answer: list[int] | None = None

    def connect(self) -> list[Any]:
        """Connects to every peer ahead of time.

        Open MPI connects a pair on first use, which needs both to take part.
        """
        requests = [self._comm.irecv(source=peer, tag=_CONNECT) for peer in self._neighbours]
        return requests + [self._comm.isend(None, peer, _CONNECT) for peer in self._neighbours]

    def announce(self, status: bytes, has_failed: bool) -> None:
        with self._lock:
            self._spread(self._rank, status, has_failed)
            self._mpi.Request.Testall(self._sends)

    def poll(self) -> dict[int, bytes]:
        """Answers what has come. Returns the exit statuses that are known."""
        with self._lock:
            while self._comm.Iprobe(tag=_MESSAGE):
                self._handle(*self._comm.recv(tag=_MESSAGE))
            if self._askers and time.monotonic() > self._call_ends:
                while self._askers:
                    self._send(self._askers.pop(), "missing", sorted(self._silent))
            if self._sends and self._mpi.Request.Testall(self._sends):
                self._sends = []
            return dict(self._statuses)

    def unresponsive(self) -> list[int]:
        """Asks for a roll call. If that gets no answer, the roll callers themselves are missing."""
        callers = [self._rank] if self._rank in _ROLL_CALLERS else list(_ROLL_CALLERS)
        with self._lock:
            self._answer = None
            for caller in callers:
                self._send(caller, "who is missing")
        ends = time.monotonic() + 3 * self._call_secs
        while self._answer is None and time.monotonic() < ends:
            time.sleep(_POLL_SECS)
            self.poll()
        return [r for r in (callers if self._answer is None else self._answer) if r != self._rank]

    def _handle(self, sender: int, kind: str, *body: Any) -> None:
        if kind == "ended" and body[0] != self._rank:
            self._statuses[body[0]] = body[1]
            self._spread(*body)
        elif kind == "who is missing":
            if not self._askers:
                self._call_ends = time.monotonic() + self._call_secs
                self._silent = set(range(self._size)) - {self._rank}
                for peer in self._silent:
                    self._send(peer, "roll call", self._call_ends)
            self._askers.add(sender)
        elif kind == "roll call":
            self._send(sender, "here", *body)
        elif kind == "here" and body[0] == self._call_ends:
            self._silent.discard(sender)
        elif kind == "missing":
            self._answer = body[0]

    def _spread(self, origin: int, status: bytes, has_failed: bool) -> None:
        if has_failed not in self._passed_on or origin == self._rank:
            self._passed_on.add(has_failed)
            for peer in self._neighbours - set(self._statuses):
                self._send(peer, "ended", origin, status, has_failed)

    def _send(self, peer: int, *message: Any) -> None:
        self._sends.append(self._comm.isend((self._rank, *message), peer, _MESSAGE))
