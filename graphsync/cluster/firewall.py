"""Keeps everybody but this process away from a TensorFlow server's own port.

The server listens on every interface, runs code for whoever connects, and has no option against
that. So its listening sockets get a packet filter, which needs no privileges. It passes loopback
traffic from one source port, which this process holds and no other user can bind.
"""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import itertools
import os
import select
import socket
import struct
from typing import Iterator, Sequence

import psutil

from graphsync import compat
from graphsync.cluster import sockets

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
# Classic BPF, as in linux/filter.h. A TCP socket's filter sees the TCP header at offset 0.
_LOAD_WORD, _LOAD_HALF, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x15, 0x06
_PROTOCOL, _HARDWARE_TYPE = -0x1000, -0x1000 + 28
_IPV4, _LOOPBACK = 0x0800, 772
_REUSE = "TF_GRPC_REUSE_PORT"


def _instruction(code: int, operand: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, operand & 0xFFFFFFFF)


_ZERO = [_instruction(_RETURN, 0)]


def _attach(target: socket.socket, option: int, program: Sequence[bytes]) -> None:
    code = ctypes.create_string_buffer(b"".join(program))
    value = struct.pack("HP", len(program), ctypes.addressof(code))
    target.setsockopt(socket.SOL_SOCKET, option, value)


def _only_from(port: int | None) -> list[bytes]:
    program = [_instruction(_RETURN, -1), *_ZERO]
    tests = [(_LOAD_WORD, _HARDWARE_TYPE, _LOOPBACK)]
    if port is not None:
        tests += [(_LOAD_WORD, _PROTOCOL, _IPV4), (_LOAD_HALF, 0, port)]
    for load, offset, value in tests:
        test = _instruction(_JUMP_IF_EQUAL, value, len(program) - 1)
        program[:0] = [_instruction(load, offset), test]
    return program


def obstacle() -> str | None:
    """Why a port cannot be guarded here, if it cannot.

    Some sandboxes accept a filter and ignore it.
    """
    try:
        with socket.socket() as listener, socket.socket() as client:
            listener.bind(("127.0.0.1", 0))
            _attach(listener, _SO_ATTACH_FILTER, _ZERO)
            listener.listen()
            client.settimeout(0.01)
            if not client.connect_ex(listener.getsockname()):
                return "the kernel ignores socket filters"
        psutil.Process().net_connections("tcp")
    except (OSError, psutil.Error) as error:
        return str(error)
    return None if sockets.kernel_tells_users() else "the kernel does not tell whose a socket is"


def _set_reuse(value: str | None) -> None:
    os.environ.pop(_REUSE, None)
    if value is not None:
        os.environ[_REUSE] = value


class Firewall:
    def __init__(self) -> None:
        self._holder, self._source = sockets.bound(0), socket.socket()
        self.port: int = self._holder.getsockname()[1]
        self._source.bind(("", 0))
        self._source.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # For this user alone.
        self._count = itertools.count()

    def connect(self) -> socket.socket:
        """All come from one port, so each goes to a loopback address of its own."""
        connection = sockets.not_for_children(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.bind(("127.0.0.1", self._source.getsockname()[1]))
        address = ipaddress.ip_address("127.0.0.1") + next(self._count) % (1 << 23)
        connection.connect((str(address), self.port))
        return connection

    @contextlib.contextmanager
    def around_building(self) -> Iterator[None]:
        """A context in which to build the server, with `start=False`.

        A newer gRPC accepts connections from the moment that it listens. So it is made to share
        its port with a socket of ours, which is given every packet, and drops it.
        """
        with self._holder as holder, contextlib.ExitStack() as undo:
            if compat.SERVER_CAN_SHARE_ITS_PORT:
                undo.callback(_set_reuse, os.environ.get(_REUSE))
                _set_reuse("true")
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                _attach(holder, _SO_ATTACH_FILTER, _ZERO)
                holder.listen()
                _attach(holder, _SO_ATTACH_REUSEPORT_CBPF, _ZERO)  # The first socket: this one.
            yield
            admit_only(self.port, self._source.getsockname()[1], holder.fileno())


def admit_only(port: int, source_port: int | None, skipped: int = -1) -> None:
    """Closes this process's listeners on `port` to all but loopback traffic from `source_port`."""
    found = psutil.Process().net_connections("tcp")
    mine = [entry for entry in found if entry.laddr.port == port and entry.fd != skipped]
    if not mine:
        raise OSError("its listening socket was not found")
    for entry in mine:
        if entry.status != psutil.CONN_LISTEN:
            raise OSError("it has accepted a connection before it was started")
        with socket.socket(fileno=os.dup(entry.fd)) as listener:
            _attach(listener, _SO_ATTACH_FILTER, _only_from(source_port))
            poll = select.poll()
            poll.register(listener, select.POLLIN)
            while poll.poll(0):  # Whoever connected before the filter was on.
                listener.accept()[0].close()
