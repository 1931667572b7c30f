"""Picks the address at which a task's peers can reach it."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from typing import Mapping, NamedTuple, Sequence

from graphsync.util.errors import SetupError

OVERRIDE = "GRAPHSYNC_INTERFACE"

_HOST_ONLY = ("docker", "br-", "virbr", "cni", "lxcbr", "lxdbr", "podman", "vboxnet", "vmnet")
_GET_FLAGS, _GET_ADDRESS, _GET_NETMASK = 0x8913, 0x8915, 0x891B
_UP_AND_RUNNING = 0x41


class Interface(NamedTuple):
    name: str
    address: ipaddress.IPv4Interface


def my_interfaces() -> list[Interface]:
    """The IPv4 interfaces that are up."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            query = struct.pack("64s", name.encode())
            with contextlib.suppress(OSError):  # It has no IPv4 address, or this is not Linux.
                flags, address, mask = (
                    fcntl.ioctl(probe, call, query)
                    for call in (_GET_FLAGS, _GET_ADDRESS, _GET_NETMASK)
                )
                if struct.unpack_from("H", flags, 16)[0] & _UP_AND_RUNNING == _UP_AND_RUNNING:
                    text = f"{socket.inet_ntoa(address[20:24])}/{socket.inet_ntoa(mask[20:24])}"
                    found.append(Interface(name, ipaddress.IPv4Interface(text)))
    return found


def is_host_only(interface: Interface) -> bool:
    return interface.name.startswith(_HOST_ONLY)


def choose_address(host: str, hosts: Mapping[str, Sequence[Interface]]) -> str:
    """The address of `host` for the others to use, given every host's interfaces."""
    if len(hosts) == 1:
        return "127.0.0.1"
    mine = hosts[host]
    listing = ", ".join(f"{name} {address}" for name, address in mine)
    wanted = [word.strip() for word in os.environ.get(OVERRIDE, "").split(",") if word.strip()]
    if wanted:
        candidates = [found for word in wanted for found in mine if _matches(found, word)]
        problem = f"{OVERRIDE}={','.join(wanted)} matches no interface"
    else:
        others = [[found.address for found in hosts[other]] for other in hosts if other != host]
        # An address that two hosts both have belongs to a bridge inside each.
        taken = {address.ip for theirs in others for address in theirs}
        candidates = sorted(
            (i for i in mine if not i.address.is_loopback and i.address.ip not in taken),
            key=lambda i: (
                is_host_only(i) or i.address.is_link_local,
                -sum(any(a.ip in i.address.network for a in theirs) for theirs in others),
            ),
        )
        problem = "the other hosts can reach no interface"
    if not candidates:
        raise SetupError(
            f"{problem} of {host.split()[0]}, which has: {listing}. "
            f"Set {OVERRIDE} to an interface's name, its address or its network."
        )
    return str(candidates[0].address.ip)


def _matches(interface: Interface, word: str) -> bool:
    try:
        return interface.address.ip in ipaddress.ip_network(word, strict=False)
    except ValueError:
        return interface.name == word


def reserve_port() -> socket.socket:
    """A bound socket. While it is open no other job is given its port, yet gRPC can bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder
