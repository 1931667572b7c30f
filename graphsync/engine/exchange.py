"""The collectives that copy without arithmetic: barrier, broadcast and allgather."""

from __future__ import annotations

import functools
import math
import operator
import pickle
from typing import Any, Sequence

import numpy as np

from graphsync.engine.reports import describe_arrays
from graphsync.engine.request import Request, Terms, digest
from graphsync.transport.base import Transport
from graphsync.util import arrays

_NOTHING = np.empty(0, np.uint8)


def _pack(values: Sequence[np.ndarray], below_bytes: float = math.inf) -> np.ndarray:
    """Lays arrays out in one buffer: a header's length, the header, then aligned numbers.

    Text goes in the header. Of an array of numbers that is too large, only the length goes.
    """
    entries: list[Any] = []
    pieces = []
    for value in values:
        if value.dtype.kind in "OSU":
            entries.append(value)
        elif value.nbytes < below_bytes:
            entries.append(value.shape)
            pieces.append(arrays.as_bytes(value))
        else:
            entries.append(len(value))
    header = pickle.dumps(entries, 4)
    pieces.insert(0, np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8))
    packed = arrays.aligned_bytes(sum(arrays.round_up(piece.size) for piece in pieces))
    start = 0
    for piece in pieces:
        packed[start : start + piece.size] = piece
        start += arrays.round_up(piece.size)
    return packed


def _unpack(packed: np.ndarray, like: Sequence[np.ndarray]) -> list[Any]:
    """The arrays, and a length in place of each that was left out."""
    data = packed.data
    stop = 8 + int.from_bytes(data[:8], "little")
    values = []
    for entry, model in zip(pickle.loads(data[8:stop]), like):
        if isinstance(entry, tuple):
            start = arrays.round_up(stop)
            entry = np.ndarray(entry, model.dtype, data, start)
            stop = start + entry.nbytes
        values.append(entry)
    return values


class Exchange(Request):
    """Gives every worker each worker's bytes. With none to give, it is a barrier."""

    def __init__(self, terms: Terms, data: np.ndarray = _NOTHING) -> None:
        super().__init__()
        self._terms = terms
        self._data = data
        self.signature = digest(terms)

    def terms(self) -> Terms:
        return self._terms

    def note(self, room: int) -> bytes | int:
        return self._data.tobytes() if self._data.size <= room else self._data.size

    def execute(self, transport: Transport, notes: Sequence[Any]) -> Any:
        buffers = [_NOTHING if isinstance(n, bytes) else arrays.aligned_bytes(n) for n in notes]
        if buffers[transport.rank].size:
            buffers[transport.rank] = self._data
        transport.share(buffers)
        self._data = _NOTHING
        return [
            np.frombuffer(bytearray(note), np.uint8) if note and not buffer.size else buffer
            for note, buffer in zip(notes, buffers)
        ]


class Broadcast(Exchange):
    def __init__(self, values: Sequence[np.ndarray], root: int, rank: int) -> None:
        agreed = [("operation", f"broadcast from root {root}"), *describe_arrays(values)]
        super().__init__(agreed, _pack(values) if rank == root else _NOTHING)
        self._values = values
        self._root = root

    def execute(self, transport: Transport, notes: Sequence[Any]) -> list[np.ndarray]:
        return _unpack(super().execute(transport, notes)[self._root], self._values)


class Gather(Exchange):
    """Its result is the joined arrays.

    Arrays shorter than `fuse_bytes` travel together. The others go straight to their places.
    """

    def __init__(self, values: Sequence[np.ndarray], fuse_bytes: int) -> None:
        values = [np.atleast_1d(value) for value in values]
        agreed = [("operation", "allgather"), *describe_arrays(values, any_length=True)]
        super().__init__(agreed, _pack(values, fuse_bytes))
        self._values = values

    def execute(self, transport: Transport, notes: Sequence[Any]) -> list[np.ndarray]:
        given = [_unpack(packed, self._values) for packed in super().execute(transport, notes)]
        rows = [[part if isinstance(part, int) else len(part) for part in parts] for parts in given]
        return [_join(transport, *column) for column in zip(self._values, zip(*given), zip(*rows))]


def _join(
    transport: Transport, mine: np.ndarray, parts: Sequence[Any], lengths: Sequence[int]
) -> np.ndarray:
    """Joins the workers' parts of one array, and fetches those that `_pack` has left out."""
    if not any(isinstance(part, int) for part in parts):
        return np.concatenate(parts)
    row_bytes = functools.reduce(operator.mul, mine.shape[1:], mine.itemsize)
    joined = arrays.aligned_bytes(sum(lengths) * row_bytes)
    buffers, start = [], 0
    for rank, (part, length) in enumerate(zip(parts, lengths)):
        place = joined[start : start + length * row_bytes]
        start += place.size
        is_missing = isinstance(part, int)
        if rank == transport.rank or not is_missing:
            place[:] = arrays.as_bytes(mine if is_missing else part)
        buffers.append(place if is_missing else _NOTHING)
    transport.share(buffers)
    return joined.view(mine.dtype).reshape(sum(lengths), *mine.shape[1:])


def share_object(transport: Transport, value: Any) -> list[Any]:
    """Every worker's `value`, for workers that are known to be at this same point."""
    data = np.frombuffer(pickle.dumps(value, 4), np.uint8)
    sizes = np.full((transport.size, 1), data.size, np.int64)
    transport.share(list(sizes.view(np.uint8)))
    buffers = Exchange((), data).execute(transport, sizes.ravel().tolist())
    return [pickle.loads(buffer.data) for buffer in buffers]
