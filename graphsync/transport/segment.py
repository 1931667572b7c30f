"""A block of memory that the workers of one host share, and POSIX semaphores inside it."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import time
from typing import BinaryIO

import numpy as np

DIRECTORY = "/dev/shm"
SEMAPHORE_BYTES = 64  # sem_t takes 32; the rest keeps two of them off one cache line.

# PyDLL keeps the GIL: handing it to a busy thread for a call this short could cost 5 ms.
_quick = ctypes.PyDLL(None)
_blocking = ctypes.CDLL(None, use_errno=True)


def create(size: int) -> BinaryIO:
    """A zeroed file that only this user can open. It has no name, so no kill leaves it behind."""
    file = tempfile.TemporaryFile(dir=DIRECTORY)
    try:
        # Without this a full /dev/shm would show up later, as SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        file.close()
        raise
    return file


def locate(file: BinaryIO) -> tuple[str, int, int]:
    """What `attach` needs to open the file in another process, while it is open here."""
    status = os.fstat(file.fileno())
    return f"/proc/{os.getpid()}/fd/{file.fileno()}", status.st_dev, status.st_ino


def attach(path: str, device: int, inode: int) -> np.ndarray:
    status = os.stat(path)
    if (status.st_dev, status.st_ino) != (device, inode):
        raise OSError("the workers are in different PID namespaces")
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


class Semaphore:
    """A POSIX semaphore in shared memory.

    Unlike a flag written from Python, it orders memory on every kind of processor.
    """

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self._address = ctypes.c_void_p(memory.ctypes.data)

    def initialize(self) -> None:
        if _blocking.sem_init(self._address, 1, 0):
            raise OSError(ctypes.get_errno(), "cannot make a semaphore in shared memory")

    def post(self) -> None:
        _quick.sem_post(self._address)

    def take(self) -> bool:
        return not _quick.sem_trywait(self._address)

    def wait(self, seconds: float) -> None:
        whole, fraction = divmod(time.time() + seconds, 1)
        _blocking.sem_timedwait(self._address, (ctypes.c_long * 2)(int(whole), int(fraction * 1e9)))
