"""Keeps strangers away from a TensorFlow server.

The server listens on every interface, and runs code for whoever connects. It has no option
against that, so we find its listening socket and attach a packet filter, which needs no
privileges: loopback traffic passes, and so does traffic from the given networks.
"""

from __future__ import annotations

import ctypes
import ipaddress
import os
import select
import socket
import struct
from typing import Iterable, Union

import psutil

Network = Union[ipaddress.IPv4Network, ipaddress.IPv6Network]

_SO_ATTACH_FILTER = 26
# Classic BPF, as in linux/filter.h.
_LOAD_WORD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_IP_HEADER = -0x100000
_PROTOCOL, _HARDWARE_TYPE = -0x1000, -0x1000 + 28
_LOOPBACK = 772
_ETHER_TYPE = {4: 0x0800, 6: 0x86DD}
_SOURCE_OFFSET = {4: 12, 6: 8}


def _instruction(code: int, operand: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, operand & 0xFFFFFFFF)


def _accept_if(tests: list[tuple[int, int, int]]) -> list[bytes]:
    """Accepts the packet if each (offset, mask, value) holds, and otherwise falls through."""
    program = [_instruction(_RETURN, -1)]
    for offset, mask, value in reversed(tests):
        program[:0] = [
            _instruction(_LOAD_WORD, offset),
            _instruction(_AND, mask),
            _instruction(_JUMP_IF_EQUAL, value, len(program)),
        ]
    return program


def _program(networks: Iterable[Network]) -> list[bytes]:
    program = _accept_if([(_HARDWARE_TYPE, -1, _LOOPBACK)])
    for network in networks:
        words = f"!{network.max_prefixlen // 32}I"
        masks = struct.unpack(words, network.netmask.packed)
        values = struct.unpack(words, network.network_address.packed)
        start = _IP_HEADER + _SOURCE_OFFSET[network.version]
        tests = [(start + 4 * i, *pair) for i, pair in enumerate(zip(masks, values))]
        program += _accept_if([(_PROTOCOL, -1, _ETHER_TYPE[network.version]), *tests])
    return [*program, _instruction(_RETURN, 0)]


def find_listeners(port: int) -> list[int]:
    """This process's descriptors that listen on the TCP port."""
    sockets = psutil.Process().net_connections("tcp")
    return [s.fd for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr.port == port]


def admit_only(descriptor: int, networks: Iterable[Network]) -> None:
    """For a server that is built but not started, and so has accepted nobody."""
    program = _program(networks)
    code = ctypes.create_string_buffer(b"".join(program))
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        option = struct.pack("HP", len(program), ctypes.addressof(code))
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        while poll.poll(0):  # Whoever connected before the filter was on.
            listener.accept()[0].close()


def resolve(host: str) -> list[Network]:
    """The networks that a name, an address or a CIDR range stands for."""
    try:
        return [ipaddress.ip_network(host, strict=False)]
    except ValueError:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [ipaddress.ip_network(str(answer[4][0]).split("%")[0]) for answer in answers]
