"""TCP sockets: listening, probing, and asking the kernel whose they are."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
import weakref
from typing import Any, Tuple

import psutil

from graphsync.cluster.layout import split_address

End = Tuple[str, int]  # An IP address and a port.

# As in linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ESTABLISHED = 4, 20, 1, 1
_NO_COOKIE = b"\xff" * 8

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def not_for_children(connection: socket.socket) -> socket.socket:
    """A forked child that held it open would make this task look alive after its death."""
    _open.add(connection)
    return connection


def _close_in_child() -> None:
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


def bound(port: int) -> socket.socket:
    """A socket that holds the port on all IPv4 and IPv6 addresses, so nobody else can."""
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:  # A kernel without IPv6.
        holder = socket.socket()
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
    except OSError:
        holder.close()
        raise
    return not_for_children(holder)


def end_of(address: Any) -> End:
    """A socket of both IP versions writes IPv4 addresses as IPv6 ones."""
    ip = ipaddress.ip_address(address[0].split("%")[0])
    return str(getattr(ip, "ipv4_mapped", None) or ip), address[1]


def ends(connection: socket.socket) -> tuple[End, End]:
    """The far end, and the near one."""
    return end_of(connection.getpeername()), end_of(connection.getsockname())


def is_this_users(source: End, destination: End) -> bool:
    """Whether a process of this user, on this host, holds the connection's `source` end."""
    ips = [ipaddress.ip_address(end[0]) for end in (source, destination)]
    family = socket.AF_INET if ips[0].version == 4 else socket.AF_INET6
    request = struct.pack("BBxxI", family, socket.IPPROTO_TCP, 1 << _ESTABLISHED)
    request += struct.pack("!HH16s16s4x", source[1], destination[1], *(ip.packed for ip in ips))
    request += _NO_COOKIE
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("IHH8x", 16 + len(request), _BY_FAMILY, _REQUEST) + request)
            answer = kernel.recv(4096)
    except (OSError, AttributeError):  # Only Linux tells.
        return False
    if struct.unpack_from("H", answer, 4)[0] != _BY_FAMILY:
        return False
    state, user, inode = struct.unpack_from("xB62xII", answer, 16)
    # A socket that its process has closed has no inode, and is reported as root's.
    return state == _ESTABLISHED and inode != 0 and user == os.geteuid()


def kernel_tells_users() -> bool:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        with socket.create_connection(listener.getsockname()) as client:
            return is_this_users(*reversed(ends(client)))


def receive(connection: socket.socket, count: int) -> bytes:
    data = connection.recv(count, socket.MSG_WAITALL) if count else b""
    while len(data) < count:  # A timeout or a signal makes the call return early.
        more = connection.recv(count - len(data), socket.MSG_WAITALL)
        if not more:
            raise ConnectionResetError("it has closed the connection")
        data += more
    return data


def hang_up(connection: socket.socket) -> None:
    """Shuts the socket down. Unlike `close`, this wakes a thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def connect(address: str, timeout_secs: float) -> socket.socket:
    connection = socket.create_connection(split_address(address), timeout_secs)
    if connection.getsockname() == connection.getpeername():  # A free port of this host can.
        _reset_on_close(connection)
        connection.close()
        raise ConnectionRefusedError("nobody listens there")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return not_for_children(connection)


def probe(address: str) -> bool | None:
    """Whether somebody listens there; None if the host does not answer."""
    try:
        with connect(address, 1) as connection:
            _reset_on_close(connection)
            return True
    except ConnectionRefusedError:
        return False
    except OSError:
        return None


def _reset_on_close(connection: socket.socket) -> None:
    """A reset leaves no TIME_WAIT entry behind."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def hang_up_on(address: str) -> None:
    """Ends this process's connections to the address. Nothing else makes gRPC give up a call."""
    with contextlib.suppress(OSError, psutil.Error):
        answers = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        wanted = {end_of(answer[4]) for answer in answers}
        for found in psutil.Process().net_connections("tcp"):
            if found.raddr and end_of(found.raddr) in wanted:
                with socket.socket(fileno=os.dup(found.fd)) as connection:
                    if ends(connection)[0] in wanted:  # The number may be another socket's by now.
                        hang_up(connection)
