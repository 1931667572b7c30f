"""Loads and tests the C library, which moves data for the shared-memory and MPI transports."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import threading
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.util import arrays
from graphsync.util.checks import is_switched_off

SWITCH = "GRAPHSYNC_KERNEL"
LIBRARY = os.path.join(os.path.dirname(__file__), "libgraphsync.so")

_INTERFACE_VERSION = 6
TYPE_CODES = {"float32": 1, "float64": 2, "bfloat16": 14, "float16": 19}  # As TensorFlow's.
OP_CODES = {"sum": 0, "product": 1, "min": 2, "max": 3}
_GiveUp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
_lost: list[Any] = []  # What MPI may still write to, after a transfer has been given up.
_SIZES = "area_bytes slot_bytes progress_offset share_bytes rank size spin_nanoseconds side"


class Group(ctypes.Structure):
    _fields_ = [
        ("memory", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        ("give_up", _GiveUp),
        ("network", ctypes.c_void_p),
    ]


class Array(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("source", "out")),
        *((name, ctypes.c_int64) for name in ("bytes", "type", "divisor", "op")),
    ]


class Watcher:
    """Has C call `watch` during a long wait, with whether the wait is new. It raises to end it."""

    def __init__(self, watch: Callable[[bool], None]) -> None:
        self.error: BaseException | None = None

        def give_up(naps: int) -> bool:
            try:
                watch(naps == 0)
            except BaseException as error:  # ctypes would print it, and carry on.
                self.error = error
                return True
            return False

        self.callback = _GiveUp(give_up)


def group(
    memory: np.ndarray,
    area_bytes: int,
    slot_bytes: int,
    progress_offset: int,
    rank: int,
    size: int,
    spin_secs: float,
) -> Group:
    """The workers of one host. `memory` begins with an area for each."""
    share_bytes = slot_bytes // size // arrays.ALIGNMENT * arrays.ALIGNMENT
    sizes = (area_bytes, slot_bytes, progress_offset, share_bytes, rank, size)
    result = Group(memory.ctypes.data, *sizes, int(spin_secs * 1e9))
    result.owned = [memory]
    return result


def keep_for_ever(*things: Any) -> None:
    _lost.append(things)


@functools.lru_cache(maxsize=None)
def type_code(dtype: np.dtype) -> int | None:
    return TYPE_CODES.get(dtype.name)


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # Several times as fast.
    except (TypeError, ValueError):  # It is read-only, empty, or of a type NumPy cannot export.
        return array.ctypes.data


class Kernel:
    """Reduces NumPy arrays. `watch` is called during long waits, and may raise."""

    def __init__(self, library: ctypes.CDLL, group: Group, watch: Callable[[], None]) -> None:
        self._reduce, self.group = library.graphsync_reduce, group
        self._watcher = Watcher(lambda _: watch())
        group.give_up = self._watcher.callback

    def reduce(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]], op: str, divisor: int) -> None:
        """Each pair is a source, and an array for the result, which may be the same."""
        fields: list[Any] = []
        for source, out in pairs:
            start = _address(source)
            fields += [start, start if out is source else _address(out)]
            fields += [source.nbytes, type_code(source.dtype), divisor, OP_CODES[op]]
        if self._reduce(self.group, struct.pack("PPqqqq" * len(pairs), *fields), len(pairs)):
            keep_for_ever(self.group, pairs)
            raise self._watcher.error or RuntimeError("MPI has reported an error")


def find() -> tuple[Any, str]:
    """The library, or None; and why."""
    if is_switched_off(SWITCH):
        return None, f"{SWITCH} turns it off"
    return load(LIBRARY)


@functools.lru_cache(maxsize=None)
def load(path: str) -> tuple[Any, str]:
    if not os.path.exists(path):
        return None, "it was not built; reinstall graphsync where there is a C compiler"
    try:
        library = ctypes.CDLL(path)
        if library.graphsync_interface_version() != _INTERFACE_VERSION:
            return None, "it is from another version of graphsync; reinstall"
        library.graphsync_reduce.argtypes = [ctypes.POINTER(Group), ctypes.c_char_p, ctypes.c_int64]
    except (OSError, AttributeError) as error:
        return None, f"it does not load ({error}); reinstall graphsync"
    if not _passes_test(library):
        return None, "it fails its self-test"
    return library, "it is built, and passes its self-test"


def _passes_test(library: ctypes.CDLL) -> bool:
    """Whether two threads that average a few chunks of each type get what NumPy gets."""
    memory = arrays.aligned_bytes(2 * 4096)
    memory[:] = 0
    given = [[np.arange(1500).astype(t) * (r + 1) for t in ("f2", "f4", "f8")] for r in (0, 1)]
    wanted = [np.empty_like(array) for array in given[0]]
    for out, *parts in zip(wanted, *given):
        arrays.combine(parts, "sum", 2, out)
    naps_left = iter(range(100))  # Naps of 50 ms. Running out raises.

    def work(rank: int) -> None:
        watch: Any = naps_left.__next__
        kernel = Kernel(library, group(memory, 4096, 1024, 2048, rank, 2, 0), watch)
        with contextlib.suppress(StopIteration):
            kernel.reduce([(array, array) for array in given[rank]], "sum", 2)

    helper = threading.Thread(target=work, args=(1,))
    helper.start()
    work(0)
    helper.join()
    return all(np.array_equal(*pair) for mine in given for pair in zip(mine, wanted))
