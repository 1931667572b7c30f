"""Passes the connections of the job's owner on to this task's TensorFlow server."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import ipaddress
import os
import socket
import sys
import threading
from typing import Callable, Sequence, Union

from graphsync.cluster import sockets
from graphsync.cluster.layout import Layout, split_address
from graphsync.cluster.mailbox import Mailbox
from graphsync.util.base_errors import SetupError
from graphsync.util.log import logger

Network = Union[ipaddress.IPv4Network, ipaddress.IPv6Network]

HTTP2 = b"PRI * HT"  # How every gRPC client begins.
_CHUNK_BYTES = 1 << 20
_MOST_WARNINGS = 8
_SET_PIPE_SIZE = 1031
_libc = ctypes.CDLL(None, use_errno=True)


def _resolve(host: str) -> list[Network]:
    """The networks that a name, an address or a CIDR range stands for."""
    try:
        return [ipaddress.ip_network(host, strict=False)]
    except ValueError:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [ipaddress.ip_network(sockets.end_of(answer[4])[0]) for answer in answers]


def allowed_networks(allow_hosts: Sequence[str]) -> list[Network]:
    networks = []
    for host in allow_hosts:
        try:
            networks += _resolve(host)
        except (OSError, UnicodeError) as error:
            raise SetupError(f"allow_hosts: {host!r} is no host or network: {error}") from None
    return networks


class Forwarder:
    """Passes connections on to a TensorFlow server, if they come from this job.

    gRPC's clients can show no key, so the kernel of their host is asked who they are.
    """

    def __init__(
        self,
        layout: Layout,
        mailbox: Mailbox | None,
        allowed: Sequence[Network],
        connect: Callable[[], socket.socket],
    ) -> None:
        self._layout, self._mailbox = layout, mailbox
        self._allowed, self._connect = allowed, connect
        self._hosts: dict[str, list[Network]] = {}
        self._refused: set[str] = set()

    def serve(self, client: socket.socket, on_proven: Callable[[], None]) -> None:
        """Passes a client that the listener has accepted on to the server, if it is admitted."""
        source, destination = sockets.ends(client)
        if not self._admits(source, destination):
            return self._warn(source[0])
        on_proven()
        with self._connect() as server:
            server.sendall(HTTP2)
            name = "graphsync-forwarder"
            back = threading.Thread(target=_copy, args=(server, client), name=name, daemon=True)
            back.start()
            _copy(client, server)
            back.join()

    def _admits(self, source: sockets.End, destination: sockets.End) -> bool:
        ip = ipaddress.ip_address(source[0])
        if any(ip in network or not network.prefixlen for network in self._allowed):
            return True
        if sockets.is_this_users(source, destination):
            return True
        if self._mailbox is None or ip.is_loopback or source[0] == destination[0]:
            return False
        for task, address in self._layout.addresses.items():
            if task != self._layout.me and any(ip in n for n in self._networks_of(address)):
                answer = self._mailbox.ask_whose(task, source, destination)
                if answer is not None:
                    return answer
        return False

    def _networks_of(self, address: str) -> list[Network]:
        host = split_address(address)[0]
        if host not in self._hosts:
            with contextlib.suppress(OSError):  # Under Kubernetes a name appears with its pod.
                self._hosts[host] = _resolve(host)
        return self._hosts.get(host, [])

    def _warn(self, ip: str) -> None:
        if ip not in self._refused and len(self._refused) < _MOST_WARNINGS:
            self._refused.add(ip)
            logger.warning(
                "graphsync: %s has refused a Session from %s, which is not known to be this "
                "user's. If it is yours, and everybody at that address may run code as you, add "
                "the address to init(allow_hosts=...).",
                self._layout.me,
                ip,
            )


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            _copy_in_kernel(source.fileno(), target.fileno())
        else:
            for data in iter(lambda: source.recv(_CHUNK_BYTES), b""):
                target.sendall(data)
    sockets.hang_up(source)
    sockets.hang_up(target)


def _copy_in_kernel(source: int, target: int) -> None:
    """A pipe passes on references to the pages, and so saves two copies."""
    ends = os.pipe()
    with open(ends[0], "rb", 0), open(ends[1], "wb", 0):
        with contextlib.suppress(OSError):  # A user may have only so much in pipes.
            fcntl.fcntl(ends[1], _SET_PIPE_SIZE, _CHUNK_BYTES)
        for count in iter(lambda: _splice(source, ends[1], _CHUNK_BYTES), 0):
            while count:
                count -= _splice(ends[0], target, count)


def _splice(source: int, target: int, count: int) -> int:
    while True:
        moved = _libc.splice(source, None, target, None, ctypes.c_size_t(count), 0)
        if moved >= 0:
            return moved
        if ctypes.get_errno() != errno.EINTR:
            raise OSError(ctypes.get_errno(), "splice has failed")
