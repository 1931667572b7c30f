"""Loads and tests the C library, the optional fast path of the shared-memory transport."""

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

_INTERFACE_VERSION = 3
TYPE_CODES = {"float32": 1, "float64": 2, "bfloat16": 14, "float16": 19}  # As TensorFlow's.
_GiveUp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
_SIZES = "area_bytes slot_bytes progress_offset share_bytes rank size spin_nanoseconds side"


class Group(ctypes.Structure):
    _fields_ = [
        ("memory", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        ("give_up", _GiveUp),
    ]


class Array(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("source", "out")),
        *((name, ctypes.c_int64) for name in ("bytes", "type", "divisor")),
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
    watcher: Watcher,
) -> Group:
    share_bytes = slot_bytes // size // arrays.ALIGNMENT * arrays.ALIGNMENT
    sizes = (area_bytes, slot_bytes, progress_offset, share_bytes, rank, size)
    return Group(memory.ctypes.data, *sizes, int(spin_secs * 1e9), 0, watcher.callback)


@functools.lru_cache(maxsize=None)
def type_code(dtype: np.dtype) -> int | None:
    return TYPE_CODES.get(dtype.name)


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # Several times as fast.
    except (TypeError, ValueError):  # It is read-only, empty, or of a type NumPy cannot export.
        return array.ctypes.data


class Kernel:
    """Sums NumPy arrays. `watch` is called during long waits, and may raise."""

    def __init__(
        self, library: Any, memory: np.ndarray, watch: Callable[[], None], **layout: Any
    ) -> None:
        self._sum, self._memory = library.graphsync_sum, memory
        self._watcher = Watcher(lambda _: watch())
        self._group = group(memory, watcher=self._watcher, **layout)

    def sum(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]], divisor: int, side: int) -> int:
        """Sums each (source, out). Returns the side for the next step."""
        fields: list[Any] = []
        for source, out in pairs:
            start = _address(source)
            fields += [start, start if out is source else _address(out)]
            fields += [source.nbytes, type_code(source.dtype), divisor]
        self._group.side = side
        gave_up = self._sum(self._group, struct.pack("PPqqq" * len(pairs), *fields), len(pairs))
        if gave_up or self._watcher.error:
            raise self._watcher.error or KeyboardInterrupt()
        return self._group.side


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
        library.graphsync_sum.argtypes = [ctypes.POINTER(Group), ctypes.c_char_p, ctypes.c_int64]
    except (OSError, AttributeError) as error:
        return None, f"it does not load ({error}); reinstall graphsync"
    if not _passes_test(library):
        return None, "it fails its self-test"
    return library, "it is built, and passes its self-test"


def _passes_test(library: Any) -> bool:
    """Two threads average a few chunks of each type, and must get what NumPy gets."""
    memory = arrays.aligned_bytes(2 * 4096)
    memory[:] = 0
    given = [[np.arange(1500).astype(t) * (r + 1) for t in ("f2", "f4", "f8")] for r in (0, 1)]
    wanted = [np.empty_like(array) for array in given[0]]
    for out, *parts in zip(wanted, *given):
        arrays.combine(parts, "sum", 2, out)
    naps_left = iter(range(100))  # Naps of 50 ms. Running out raises.

    def work(rank: int) -> None:
        sizes = {"area_bytes": 4096, "slot_bytes": 1024, "progress_offset": 2048}
        watch: Any = naps_left.__next__
        kernel = Kernel(library, memory, watch, rank=rank, size=2, spin_secs=0, **sizes)
        with contextlib.suppress(StopIteration):
            kernel.sum([(array, array) for array in given[rank]], 2, 0)

    helper = threading.Thread(target=work, args=(1,))
    helper.start()
    work(0)
    helper.join()
    return all(np.array_equal(*pair) for mine in given for pair in zip(mine, wanted))
