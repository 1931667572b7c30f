"""Reaches the daemon that `graphsync run` keeps on this host, in a job that it may launch again.

It imports no TensorFlow, and nothing else that is slow.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Sequence

VARIABLE = "GRAPHSYNC_LAUNCH"
_ANSWER_SECS = 60
_CREDENTIALS = struct.Struct("iII")

# How a task has ended, or is about to.
FAILED = "failed"  # By the script's own fault.
LOST_PEER = "lost a peer"
KILLED = "killed"
SIGNALLED, STOPPED = "signalled", "stopped"  # In good order: for its own signal, or otherwise.
EXITED = "exited"
RESIZED = 199  # The status of a task that has made way for a launch of another size.


class LaunchSpec(NamedTuple):
    """One run of mpirun."""

    number: int  # From 0.
    processes: int
    job: str
    daemons: Sequence[int]  # One of them may be on this host.

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def current_launch() -> LaunchSpec | None:
    return LaunchSpec(*json.loads(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None


def address_of(job: str, daemon: int) -> str:
    """An abstract socket's, which leaves no file behind."""
    return f"\0graphsync-{job}-{daemon}"


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener


class Channel:
    """A connection between two processes of one user.

    Anybody on the host can connect to an abstract socket.
    """

    def __init__(self, peer: socket.socket) -> None:
        found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(found)[1] != os.geteuid():
            peer.close()
            raise PermissionError("the other end of the socket is another user's")
        self._socket, self._connection = peer, Connection(os.dup(peer.fileno()))

    def send(self, *message: Any, files: Sequence[int] = ()) -> None:
        self._connection.send((message, len(files)))
        if files:
            reduction.sendfds(self._socket, list(files))

    def receive(self, timeout_secs: float | None = _ANSWER_SECS) -> tuple[Any, list[int]]:
        """A message, and the descriptors that have come with it."""
        try:
            if not self._connection.poll(timeout_secs):
                raise TimeoutError("the daemon of graphsync run does not answer")
            message, count = self._connection.recv()
            files = reduction.recvfds(self._socket, count) if count else []
        except EOFError:
            raise ConnectionResetError("the other end of the socket has gone") from None
        for file in files:
            os.set_inheritable(file, False)
        return message, files

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


def connect_to(address: str) -> Channel:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.connect(address)
    except OSError:
        peer.close()
        raise
    return Channel(peer)


def connect(launch: LaunchSpec) -> Channel:
    for daemon in launch.daemons:
        with contextlib.suppress(OSError):
            return connect_to(address_of(launch.job, daemon))
    raise ConnectionRefusedError("graphsync run has no daemon on this host")


def ask(*request: Any, files: Sequence[int] = ()) -> tuple[Any, list[int]]:
    """The answer is None if there is no daemon. `graphsync run` notices that by itself."""
    launch = current_launch()
    if launch is not None:
        with contextlib.suppress(OSError), contextlib.closing(connect(launch)) as channel:
            channel.send(launch.number, *request, files=files)
            (answer,), files = channel.receive()
            return answer, list(files)
    return None, []


def report(how: str, status: int = 1) -> None:
    """Tells the daemon how this task is about to end.

    Afterwards mpirun kills the others, which would hide the cause.
    """
    ask("report", how, status)
