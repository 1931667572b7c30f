"""Python's end of the native path (c/path.c), which serves workers that share one host."""

from __future__ import annotations

import ctypes
import functools
import os
import time
import weakref
from ctypes import POINTER, c_bool, c_double, c_int64, c_uint64, c_void_p
from typing import Any, Callable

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
        ("epoch_began", c_double),
        ("broken", c_bool),
    ]


class OpRecord(ctypes.Structure):
    _fields_ = [
        ("native_path", POINTER(_Path)),
        ("handle", c_int64),
        ("place", c_uint64),
        ("context", c_uint64),
        ("graph", POINTER(c_int64)),
        ("updates", POINTER(c_int64)),
        ("divisor", c_int64),
        ("calls", c_int64),
    ]


class _Call(ctypes.Structure):
    _fields_ = [
        ("site", POINTER(OpRecord)),
        *((name, c_int64) for name in ("count", "shapes_length", "posted")),
        ("arrays", POINTER(loader.Array)),
        ("shapes", POINTER(c_int64)),
        ("run", c_double),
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
        self._native_path = _Path(group, memory.ctypes.data + size * area)
        self._events: np.ndarray | None = None
        self._labels: dict[int, str] = {}

    def open_record(
        self,
        owner: Any,
        label: str,
        identity: tuple[c_int64, bytes],
        context: bytes,
        updates: c_int64,
        divisor: int,
    ) -> int:
        """Returns a handle for the ops of one allreduce, good for as long as `owner` lives."""
        graph, place = identity
        digests = [int.from_bytes(digest, "little") for digest in (place, context)]
        cells = [ctypes.pointer(cell) for cell in (graph, updates)]
        site = OpRecord(ctypes.pointer(self._native_path), _NONCE, *digests, *cells, divisor)
        if not self._library.graphsync_open_record(site):
            raise MemoryError()
        weakref.finalize(owner, self._close_record, site).atexit = False
        if self._events is not None:
            self._labels[site.handle] = label
        return site.handle

    def _close_record(self, site: OpRecord) -> None:
        self._library.graphsync_close_record(site)

    def has_waiting_peers(self) -> bool:
        """Whether some worker waits at the rendezvous."""
        return self._library.graphsync_anyone_at(self._native_path.rendezvous)

    def begin_epoch(self) -> None:
        """Keeps the runs that are under way from pairing with later ones."""
        self._library.graphsync_begin_epoch(self._native_path, time.time())

    def close(self) -> None:
        """From now on every worker takes the fallback."""
        self._library.graphsync_close_path(self._native_path)

    @property
    def breakage(self) -> BaseException | None:
        """Why a sum was given up half done."""
        return (self._watcher.error or MemoryError()) if self._native_path.broken else None

    def record(self, most_events: int) -> None:
        self._events = np.zeros([most_events, 4], np.int64)
        self._native_path.events, self._native_path.most_events = (
            self._events.ctypes.data,
            most_events,
        )

    def events(self) -> list[tuple[str, float, float, float]]:
        """As the timeline's, on the clock of `time.monotonic`."""
        assert self._events is not None
        count = self._native_path.event_count
        rows = np.roll(self._events[:count], -count, 0).tolist()
        return [(self._labels[site], a / 1e9, b / 1e9, c / 1e9) for site, a, b, c in rows]


class Fallback:
    """A call that Python has to finish. `values` are to be overwritten with their results."""

    def __init__(self, handle: int) -> None:
        self._library = loader.load(loader.LIBRARY)[0]
        self._call = self._library.graphsync_begin_fallback(handle)
        if not self._call:
            raise MemoryError("out of memory, or one op is running in too many threads at once")
        call = self._call.contents
        self.site, self.run, self.posted = call.site.contents.handle, call.run, call.posted / 1e9
        self.values = []
        shapes = iter(call.shapes[: call.shapes_length])
        for array in call.arrays[: call.count]:
            shape = [next(shapes) for _ in range(next(shapes))]
            memory = (ctypes.c_char * array.bytes).from_address(array.out) if array.bytes else b""
            self.values.append(np.ndarray(shape, loader.DTYPES[array.type], memory))

    def end(self, summed: bool) -> None:
        self.values = []
        self._library.graphsync_end_fallback(self._call, summed)
