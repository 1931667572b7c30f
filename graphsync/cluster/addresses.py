"""Picks the address at which a task's peers can reach it."""

from __future__ import annotations

import ipaddress
import os
import socket
from typing import Mapping, NamedTuple, Sequence

import psutil

from graphsync.util.base_errors import SetupError

OVERRIDE = "GRAPHSYNC_INTERFACE"

_HOST_ONLY = ("docker", "br-", "virbr", "cni", "lxcbr", "lxdbr", "podman", "vboxnet", "vmnet")


class Interface(NamedTuple):
    name: str
    address: ipaddress.IPv4Interface


def my_interfaces() -> list[Interface]:
    """The IPv4 interfaces that are up."""
    states = psutil.net_if_stats()
    return [
        Interface(name, ipaddress.IPv4Interface(f"{entry.address}/{entry.netmask}"))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in states and states[name].isup
    ]


def is_host_only(interface: Interface) -> bool:
    return interface.name.startswith(_HOST_ONLY)


def choose_address(host: str, hosts: Mapping[str, Sequence[Interface]]) -> str:
    """The address of `host` for the others to use, given every host's interfaces."""
    if len(hosts) == 1:
        return "127.0.0.1"
    mine = hosts[host]
    listing = ", ".join(f"{name} {address}" for name, address in mine)
    wanted = _wanted()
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


def tell_nccl() -> None:
    """Names the job's interfaces to NCCL, which would otherwise pick its own."""
    names = [found.name for word in _wanted() for found in my_interfaces() if _matches(found, word)]
    if names:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" + ",".join(dict.fromkeys(names)))


def _wanted() -> list[str]:
    return [word.strip() for word in os.environ.get(OVERRIDE, "").split(",") if word.strip()]


def _matches(interface: Interface, word: str) -> bool:
    try:
        return interface.address.ip in ipaddress.ip_network(word, strict=False)
    except ValueError:
        return interface.name == word


def reserve_port() -> socket.socket:
    """A bound socket. While it is open no other job is given its port, yet a task can bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder
