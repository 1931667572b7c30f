"""Python's end of the native path (c/path.c)."""

from __future__ import annotations

import ctypes
import functools
import os
import time
import weakref
from ctypes import POINTER, c_bool, c_double, c_int64, c_uint64, c_void_p
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from graphsync.native import loader
from graphsync.util import arrays

_KINDS = ("allreduce", "allgather", "reducescatter", "alltoall")  # As in c/graphsync.h.
_FLAGS, _RESOURCE_EXHAUSTED = 1024, 8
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
        ("engine_rounds", c_uint64),
        ("awaited", c_bool * _FLAGS),
    ]


class GraphRecord(ctypes.Structure):
    _fields_ = [
        ("number", c_int64),
        ("step_id", c_double),
        *((name, c_int64) for name in ("run_posts", "expected")),
    ]


class OpRecord(ctypes.Structure):
    """A collective in a graph. Both paths make their requests from it."""

    _fields_ = [
        ("graph", POINTER(GraphRecord)),
        ("place", c_uint64),
        *((name, c_bool) for name in ("is_named", "overlapped")),
        *((name, c_uint64) for name in ("context", "hint", "asks_for_check")),
        ("updates", POINTER(c_int64)),
        ("posts", c_int64),
        ("path", POINTER(_Path)),
        *((name, c_int64) for name in ("handle", "kind", "op", "divisor", "calls", "waiters")),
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
def _declare(library: ctypes.CDLL) -> Any:
    for name, result, *arguments in [
        ("allocate_result", c_bool, POINTER(_Call), c_int64, c_int64),
        ("anyone_at", c_bool, c_void_p),
        ("begin_fallback", POINTER(_Call), c_int64),
        ("begin_epoch", None, POINTER(_Path), c_double),
        ("close_path", None, POINTER(_Path)),
        ("close_record", None, POINTER(OpRecord)),
        ("rendezvous_bytes", c_int64, c_int64),
        ("end_fallback", None, POINTER(_Call), ctypes.c_int, ctypes.c_char_p, c_bool),
        ("open_record", c_bool, POINTER(OpRecord)),
        ("record_events", None, POINTER(_Path), c_void_p, c_int64),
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


def memory_bytes(library: ctypes.CDLL, size: int) -> int:
    return size * _area_bytes(size) + _declare(library).graphsync_rendezvous_bytes(size)


def on_one_host(
    library: ctypes.CDLL, memory: np.ndarray, rank: int, size: int, spin_secs: float, crowded: bool
) -> NativePath:
    """The native path among the workers of one host.

    `memory` is shared by all workers, and begins as zeros.
    """
    slot, area = _slot_bytes(size), _area_bytes(size)
    group = loader.group(memory, area, slot, 2 * slot, rank, size, spin_secs)
    # A small bucket stays in cache until it is applied. Where workers share cores there is less
    # cache for each, and one that waits wastes no core.
    return NativePath(library, group, memory[size * area :], 1 << 20 if crowded else 4 << 20)


def between_hosts(library: ctypes.CDLL, group: loader.Group) -> NativePath:
    flags = arrays.aligned_bytes(_declare(library).graphsync_rendezvous_bytes(0))
    flags[:] = 0
    return NativePath(library, group, flags, 4 << 20)


class NativePath:
    def __init__(
        self, library: ctypes.CDLL, group: loader.Group, rendezvous: np.ndarray, bucket_bytes: int
    ) -> None:
        self.bucket_bytes = bucket_bytes  # The same on all workers.
        self._library, self._owned = _declare(library), (group, rendezvous)
        # Called now and then during a wait for data, with whether that is new. It raises to end it.
        self.watch: Callable[[bool], None] = lambda is_new: None
        self._watcher = loader.Watcher(lambda is_new: self.watch(is_new))
        group.give_up = self._watcher.callback
        self._path = _Path(group, rendezvous.ctypes.data)
        self._events = np.zeros([0, 4], np.int64)
        self._flags: set[int] = set()
        self._labels: dict[int, str] = {}

    def open_record(
        self, owner: Any, record: OpRecord, label: str, kind: str, op: str = "sum", divisor: int = 1
    ) -> int:
        """Returns a handle for the kernels, good for as long as `owner` lives."""
        record.path, record.handle = ctypes.pointer(self._path), _NONCE
        record.kind, record.op, record.divisor = _KINDS.index(kind), loader.OP_CODES[op], divisor
        if not self._library.graphsync_open_record(record):
            raise MemoryError()
        weakref.finalize(owner, self._close_record, record).atexit = False
        self._labels[record.handle] = label
        return record.handle

    def _close_record(self, record: OpRecord) -> None:
        self._library.graphsync_close_record(record)
        if not self._events.size:
            del self._labels[record.handle]

    def follow_engine(self, rounds: int, places: Iterable[int] | None) -> None:
        """Ops with these places, or with None all, fall back at once: the engine awaits them."""
        flags = set(range(_FLAGS)) if places is None else {place % _FLAGS for place in places}
        self._path.engine_rounds = rounds
        for flag in flags ^ self._flags:
            self._path.awaited[flag] = flag in flags
        self._flags = flags

    def set_failed_runs(self, count: int) -> None:
        self._library.graphsync_set_failed_runs(self._path, count)

    def has_waiting_peers(self) -> bool:
        """Whether some worker waits at the rendezvous."""
        return self._library.graphsync_anyone_at(self._path.rendezvous)

    def begin_epoch(self) -> None:
        """Keeps the runs that are under way from pairing with later ones."""
        self._library.graphsync_begin_epoch(self._path, time.time())

    def close(self) -> None:
        """Has every worker fall back to Python from now on."""
        self._library.graphsync_close_path(self._path)

    @property
    def breakage(self) -> BaseException | None:
        """Why a transfer was given up half done."""
        if not self._path.broken:
            return None
        loader.keep_for_ever(self._owned)
        return self._watcher.error or RuntimeError("memory has run out, or MPI has failed")

    def record(self, most_events: int) -> None:
        """Starts a new timeline; or with 0, stops."""
        events = np.zeros([most_events, 4], np.int64)
        address = events.ctypes.data if most_events else None
        self._library.graphsync_record_events(self._path, address, most_events)
        self._events = events

    def events(self) -> list[tuple[str, float, float, float]]:
        """The recorded transfers as the timeline's events, on the clock of `time.monotonic`."""
        count = self._path.event_count
        rows = np.roll(self._events[:count], -count, 0).tolist()
        return [(self._labels[op], a / 1e9, b / 1e9, c / 1e9) for op, a, b, c in rows]


class Fallback:
    """A call that Python has to finish. An allreduce may overwrite its `values`."""

    def __init__(self, handle: int, dtype_of: Callable[[int], Any]) -> None:
        """`dtype_of` gives NumPy's type for each of TensorFlow's numbers."""
        self._library = loader.load(loader.LIBRARY)[0]
        self._call = self._library.graphsync_begin_fallback(handle)
        if not self._call:
            raise MemoryError("out of memory, or one op is running in too many threads at once")
        call = self._call.contents
        self.record, self.step_id = call.record.contents.handle, call.step_id
        self.posted = call.posted / 1e9
        self._is_in_place = _KINDS[call.record.contents.kind] == "allreduce"
        self.values = []
        shapes = iter(call.shapes[: call.shapes_length])
        for array in call.arrays[: call.count]:
            shape = [next(shapes) for _ in range(next(shapes))]
            address = array.out if self._is_in_place else array.source
            self.values.append(_view(address, array.bytes, dtype_of(array.type), shape))

    def succeed(self, results: Sequence[np.ndarray]) -> None:
        for index, result in enumerate(results):
            if not self._is_in_place:
                if not self._library.graphsync_allocate_result(self._call, index, len(result)):
                    return self.fail(_RESOURCE_EXHAUSTED, "graphsync has run out of memory", False)
            out = self._call.contents.arrays[index].out
            if result.size and out != result.ctypes.data:
                _view(out, result.nbytes, result.dtype, result.shape)[...] = result
        self._library.graphsync_end_fallback(self._call, 0, b"", False)

    def fail(self, code: int, message: str, may_be_in_use: bool) -> None:
        """Ends the call with this status, which `collect` then returns."""
        text = message.encode(errors="replace")
        self._library.graphsync_end_fallback(self._call, code, text, may_be_in_use)


def _view(address: int, nbytes: int, dtype: Any, shape: Sequence[int]) -> np.ndarray:
    memory: Any = (ctypes.c_char * nbytes).from_address(address) if nbytes else bytearray()
    return np.ndarray(shape, dtype, memory)
