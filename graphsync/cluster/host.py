"""The machine that a process runs on, and its share of the cores."""

from __future__ import annotations

import ctypes
import os
import socket
from pathlib import Path
from typing import NamedTuple, Sequence

import psutil

from graphsync.cluster import gpus

CGROUPS, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


class HostInfo(NamedTuple):
    host: str
    cpus: frozenset[int]
    gpus: gpus.Gpus | None
    # For each cgroup that limits the task: an id, and its cores.
    quotas: Sequence[tuple[int, float]] = ()


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cpus_of(pid: int) -> frozenset[int]:
    try:
        return frozenset(psutil.Process(pid).cpu_affinity())
    except (AttributeError, psutil.Error):  # macOS has no affinities, and process 1 may be hidden.
        return frozenset(range(os.cpu_count() or 1))


def _cpu_quotas() -> list[tuple[int, float]]:
    """This process's CPU quotas. A container with one still sees all of its host's cores."""
    quotas = []
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        if controllers:  # cgroups v1
            root, files = f"{CGROUPS}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            root, files = f"{CGROUPS}/", ["cpu.max"]
        # A container has its own group at the root, though the path may still be the host's.
        for ancestor in [Path(path), *Path(path).parents]:
            folder = f"{root}{ancestor}"
            numbers = " ".join(_read(f"{folder}/{name}") for name in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():
                quotas.append((os.stat(folder).st_ino, int(numbers[0]) / int(numbers[1])))
    return quotas


def my_host_info() -> HostInfo:
    # Cloned machines can have the same name, but not the same boot.
    return HostInfo(
        f"{socket.gethostname()} {_read('/proc/sys/kernel/random/boot_id')}",
        _cpus_of(os.getpid()),
        gpus.usable(),
        _cpu_quotas(),
    )


def cores_for(info: HostInfo, everyone: Sequence[HostInfo]) -> float:
    """The cores that `info` gets if those who may use the same ones share them evenly."""
    local = [other for other in everyone if other.host == info.host]
    shares = [len(info.cpus) / max(1, sum(bool(other.cpus & info.cpus) for other in local))]
    shares += [q[1] / max(1, sum(q in other.quotas for other in local)) for q in info.quotas]
    return min(shares)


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
