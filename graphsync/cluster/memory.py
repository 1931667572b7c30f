"""The memory that this process has, and what its host and its control groups could still give."""

from __future__ import annotations

import contextlib
import ctypes
import math
import resource
from pathlib import Path
from typing import Iterator

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# For version 2 and version 1: the files with the limit and the use, and the line of memory.stat
# with the cached pages that the kernel would give up first.
_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LEAST_MAPPED, _USUALLY_MAPPED = 128 << 10, 32 << 20  # The range of glibc's own threshold.
_libc = ctypes.CDLL(None)


def give_back_freed() -> None:
    """Returns to the system the pages that glibc has kept of freed blocks."""
    _libc.malloc_trim(0)


@contextlib.contextmanager
def without_gaps() -> Iterator[None]:
    """Has glibc map each tensor by itself, so that the process holds only what is in use.

    Its heaps would otherwise grow to twice that, as aligned blocks leave gaps that it cannot reuse.
    """
    _libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED)
    try:
        yield
    finally:
        give_back_freed()
        _libc.mallopt(_M_MMAP_THRESHOLD, _USUALLY_MAPPED)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUALLY_MAPPED)


def free_bytes() -> float:
    return min([psutil.virtual_memory().available, *map(free_in_cgroup, _own_cgroups())])


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """The largest resident size that this process has had. Linux counts in kilobytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _own_cgroups() -> Iterator[Path]:
    """The folders of this process's control groups, and of their ancestors.

    In a container, the root is the container's own.
    """
    listing = Path("/proc/self/cgroup")
    if listing.exists():
        for line in listing.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in [own, *own.parents])


def free_in_cgroup(folder: Path) -> float:
    for limit, usage, cache in _FILES:
        # The group may have another version, or the limit "max".
        with contextlib.suppress(OSError, ValueError):
            free = int((folder / limit).read_text()) - int((folder / usage).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            return free + int(counts.get(cache, 0))
    return math.inf
