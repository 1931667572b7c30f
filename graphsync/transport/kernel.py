"""Loads and tests kernel.c, the optional fast path of the shared-memory transport."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import threading
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.transport import arrays

SWITCH = "GRAPHSYNC_KERNEL"
LIBRARY = os.path.join(os.path.dirname(__file__), "libgraphsync.so")

_INTERFACE_VERSION = 1
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}
_GiveUp = ctypes.CFUNCTYPE(ctypes.c_int)
_SIZES = "area_bytes slot_bytes progress_offset share_bytes rank size spin_nanoseconds side"


class _Group(ctypes.Structure):
    _fields_ = [
        ("memory", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        ("give_up", _GiveUp),
    ]


@functools.lru_cache(maxsize=None)
def type_code(dtype: np.dtype) -> int | None:
    return _TYPES.get(dtype.name)


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # Several times as fast.
    except (
        TypeError,
        ValueError,
    ):  # It is read-only, empty, or of a type that NumPy cannot export.
        return array.ctypes.data


class Kernel:
    """One worker's use of the library. `watch` is called during long waits, and may raise."""

    def __init__(
        self, library: Any, memory: np.ndarray, watch: Callable[[], None], **sizes: int
    ) -> None:
        self._sum = library.graphsync_sum
        self._memory, self._watch = memory, watch
        self._error: BaseException | None = None
        self._group = _Group(memory.ctypes.data, give_up=_GiveUp(self._give_up), **sizes)

    def sum(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]], divisor: int, side: int) -> int:
        """Sums each (source, out), all of one dtype. Returns the side for the next step."""
        fields = []
        for source, out in pairs:
            start = _address(source)
            fields += [start, start if out is source else _address(out), source.nbytes]
        table = struct.pack("PPq" * len(pairs), *fields)
        self._group.side = side
        if self._sum(self._group, table, len(pairs), type_code(pairs[0][0].dtype), divisor):
            raise self._error or KeyboardInterrupt()
        return self._group.side

    def _give_up(self) -> bool:
        try:
            self._watch()
        except BaseException as error:  # ctypes would print it, and carry on.
            self._error = error
        return self._error is not None


def find() -> tuple[Any, str]:
    """The library, or None; and why."""
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "no", "false"):
        return None, f"{SWITCH} turns it off"
    return _load(LIBRARY)


@functools.lru_cache(maxsize=None)
def _load(path: str) -> tuple[Any, str]:
    if not os.path.exists(path):
        return None, "it was not built; reinstall graphsync where there is a C compiler"
    try:
        library = ctypes.CDLL(path)
        if library.graphsync_interface_version() != _INTERFACE_VERSION:
            return None, "it is from another version of graphsync; reinstall"
        int64 = ctypes.c_int64
        library.graphsync_sum.argtypes = [
            *(ctypes.POINTER(_Group), ctypes.c_char_p, int64, ctypes.c_int, int64)
        ]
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
    patience = iter(range(100))  # Naps of 50 ms. Running out raises.

    def work(rank: int) -> None:
        sizes = {"area_bytes": 4096, "slot_bytes": 1024, "progress_offset": 2048}
        watch: Any = patience.__next__
        kernel, side = (
            Kernel(library, memory, watch, share_bytes=512, rank=rank, size=2, **sizes),
            0,
        )
        with contextlib.suppress(StopIteration):
            for array in given[rank]:
                side = kernel.sum([(array, array)], 2, side)

    helper = threading.Thread(target=work, args=(1,))
    helper.start()
    work(0)
    helper.join()
    return all(np.array_equal(*pair) for mine in given for pair in zip(mine, wanted))
