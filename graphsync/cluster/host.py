"""The machine that a process runs on, and its share of the cores."""

from __future__ import annotations

import ctypes
import os
import socket
from pathlib import Path
from typing import NamedTuple, Sequence

from graphsync.cluster import gpus


class HostInfo(NamedTuple):
    host: str
    cpus: frozenset[int]
    gpus: gpus.Gpus | None


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cpus_of(pid: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(pid))
    except (AttributeError, OSError):
        return frozenset(range(os.cpu_count() or 1))


def my_host_info() -> HostInfo:
    # Cloned machines can have the same name, but not the same boot.
    return HostInfo(
        f"{socket.gethostname()} {_read('/proc/sys/kernel/random/boot_id')}",
        _cpus_of(0),
        gpus.usable(),
    )


def cores_for(info: HostInfo, everyone: Sequence[HostInfo]) -> float:
    """The cores that `info` gets if those who may use the same ones share them evenly."""
    rivals = sum(other.host == info.host and bool(other.cpus & info.cpus) for other in everyone)
    return len(info.cpus) / max(rivals, 1)


def is_crowded(host: str, everyone: Sequence[HostInfo]) -> bool:
    """Whether some task there has less than a core."""
    local = [info for info in everyone if info.host == host]
    return any(cores_for(info, local) < 1 for info in local)


def is_pinned_to_one_core(info: HostInfo) -> bool:
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(topology.format(cpu)) or cpu for cpu in info.cpus}
    # Process 1 has all the cores that the machine or container allows.
    return len(cores) == 1 and len(_cpus_of(1)) > len(info.cpus)


def keep_freed_memory() -> None:
    """Stops glibc from giving a step's buffers back to the system, to be faulted in again.

    It keeps twice the largest block that it has seen freed, counting blocks up to 32 MB. So this
    changes no setting, and does nothing under another allocator or a user's MALLOC_* variables.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(31 << 20)))
