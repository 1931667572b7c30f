"""Python's end of the native path (c/path.c), which serves workers that share one host."""

from __future__ import annotations

import ctypes
import functools
import os
import time
import weakref
from ctypes import POINTER, c_bool, c_double, c_int64, c_uint64, c_void_p
from typing import Any, Callable, Mapping

import numpy as np

from graphsync.native import loader
from graphsync.util import arrays

_NONCE = int.from_bytes(os.urandom(4), "little") >> 1 << 32


class _Path(ctypes.Structure):
    _fields_ = [
        ("group", loader.Group),
        ("rendezvous", c_void_p),
        ("events", c_void_p),
        ("most_events", c_int64),
        ("event_count", c_int64),
        ("epoch", c_uint64),
        ("failed_runs", c_uint64),
        ("epoch_began", c_double),
        ("broken", c_bool),
    ]


class GraphRecord(ctypes.Structure):
    _fields_ = [("number", c_int64), ("posts", c_int64)]


class OpRecord(ctypes.Structure):
    """A collective in a graph. Both paths make their requests from it."""

    _fields_ = [
        ("graph", POINTER(GraphRecord)),
        ("place", c_uint64),
        *((name, c_bool) for name in ("is_named", "overlapped")),
        *((name, c_uint64) for name in ("context", "hint", "checksum")),
        ("updates", POINTER(c_int64)),
        ("posts", c_int64),
        ("path", POINTER(_Path)),
        *((name, c_int64) for name in ("handle", "divisor", "calls", "waiters")),
    ]


class _Call(ctypes.Structure):
    _fields_ = [
        ("record", POINTER(OpRecord)),
        *((name, c_int64) for name in ("count", "shapes_length", "posted")),
        ("arrays", POINTER(loader.Array)),
        ("shapes", POINTER(c_int64)),
        ("step_id", c_double),
    ]


@functools.lru_cache(maxsize=None)
def _declare(library: Any) -> Any:
    for name, result, *arguments in [
        ("anyone_at", c_bool, c_void_p),
        ("begin_fallback", POINTER(_Call), c_int64),
        ("begin_epoch", None, POINTER(_Path), c_double),
        ("close_path", None, POINTER(_Path)),
        ("close_record", None, POINTER(OpRecord)),
        ("rendezvous_bytes", c_int64, c_int64),
        ("end_fallback", None, POINTER(_Call), c_bool),
        ("open_record", c_bool, POINTER(OpRecord)),
        ("set_failed_runs", None, POINTER(_Path), c_uint64),
    ]:
        function = getattr(library, f"graphsync_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _slot_bytes(size: int) -> int:
    """A chunk and its slot should fit a core's own cache, even if two workers share the core."""
    return arrays.round_up(max(1 << 15, 64 * size, min(1 << 18, (4 << 20) // size)))


def _area_bytes(size: int) -> int:
    return 2 * _slot_bytes(size) + 2 * arrays.ALIGNMENT


def memory_bytes(library: Any, size: int) -> int:
    return size * _area_bytes(size) + _declare(library).graphsync_rendezvous_bytes(size)


class NativePath:
    """`memory` is shared by all workers, and begins as zeros."""

    def __init__(
        self,
        library: Any,
        memory: np.ndarray,
        rank: int,
        size: int,
        spin_secs: float,
        crowded: bool,
    ) -> None:
        self.crowded = crowded  # The same on all workers.
        self._library, self._memory = _declare(library), memory
        # Called now and then while a sum waits, with whether the wait is new. It raises to end it.
        self.watch: Callable[[bool], None] = lambda is_new: None
        self._watcher = loader.Watcher(lambda is_new: self.watch(is_new))
        slot, area = _slot_bytes(size), _area_bytes(size)
        group = loader.group(memory, area, slot, 2 * slot, rank, size, spin_secs, self._watcher)
        self._path = _Path(group, memory.ctypes.data + size * area)
        self._events: np.ndarray | None = None
        self._labels: dict[int, str] = {}

    def open_record(self, owner: Any, record: OpRecord, label: str, divisor: int) -> int:
        """Returns a handle for the kernels, good for as long as `owner` lives."""
        record.path, record.handle, record.divisor = ctypes.pointer(self._path), _NONCE, divisor
        if not self._library.graphsync_open_record(record):
            raise MemoryError()
        weakref.finalize(owner, self._close_record, record).atexit = False
        if self._events is not None:
            self._labels[record.handle] = label
        return record.handle

    def _close_record(self, record: OpRecord) -> None:
        self._library.graphsync_close_record(record)

    def set_failed_runs(self, count: int) -> None:
        self._library.graphsync_set_failed_runs(self._path, count)

    def has_waiting_peers(self) -> bool:
        """Whether some worker waits at the rendezvous."""
        return self._library.graphsync_anyone_at(self._path.rendezvous)

    def begin_epoch(self) -> None:
        """Keeps the runs that are under way from pairing with later ones."""
        self._library.graphsync_begin_epoch(self._path, time.time())

    def close(self) -> None:
        """From now on every worker falls back to Python."""
        self._library.graphsync_close_path(self._path)

    @property
    def breakage(self) -> BaseException | None:
        """Why a sum was given up half done."""
        return (self._watcher.error or MemoryError()) if self._path.broken else None

    def record(self, most_events: int) -> None:
        self._events = np.zeros([most_events, 4], np.int64)
        self._path.events, self._path.most_events = (
            self._events.ctypes.data,
            most_events,
        )

    def events(self) -> list[tuple[str, float, float, float]]:
        """As the timeline's, on the clock of `time.monotonic`."""
        assert self._events is not None
        count = self._path.event_count
        rows = np.roll(self._events[:count], -count, 0).tolist()
        return [(self._labels[op], a / 1e9, b / 1e9, c / 1e9) for op, a, b, c in rows]


class Fallback:
    """A call that Python has to finish. `values` are to be overwritten with their results."""

    def __init__(self, handle: int, dtypes: Mapping[int, Any]) -> None:
        """`dtypes` has NumPy's type for each of TensorFlow's numbers."""
        self._library = loader.load(loader.LIBRARY)[0]
        self._call = self._library.graphsync_begin_fallback(handle)
        if not self._call:
            raise MemoryError("out of memory, or one op is running in too many threads at once")
        call = self._call.contents
        self.record, self.step_id = call.record.contents.handle, call.step_id
        self.posted = call.posted / 1e9
        self.values = []
        shapes = iter(call.shapes[: call.shapes_length])
        for array in call.arrays[: call.count]:
            shape = [next(shapes) for _ in range(next(shapes))]
            memory = (ctypes.c_char * array.bytes).from_address(array.out) if array.bytes else b""
            self.values.append(np.ndarray(shape, dtypes[array.type], memory))

    def end(self, summed: bool) -> None:
        self.values = []
        self._library.graphsync_end_fallback(self._call, summed)
