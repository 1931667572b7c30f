"""The collectives that copy without arithmetic: barrier, broadcast and allgather."""

from __future__ import annotations

import pickle
from typing import Any, Sequence

import numpy as np

from graphsync.transport import arrays
from graphsync.transport.base import Transport
from graphsync.transport.reports import describe_arrays
from graphsync.transport.request import Request, Terms, digest

_NOTHING = np.empty(0, np.uint8)


def _pack(values: Sequence[np.ndarray]) -> np.ndarray:
    """Lays arrays out in one buffer: a header's length, the header, then aligned numbers."""
    is_text = [value.dtype.kind in "OSU" for value in values]
    header = pickle.dumps([v if text else v.shape for v, text in zip(values, is_text)], 4)
    pieces = [np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)]
    pieces += [arrays.as_bytes(value) for value, text in zip(values, is_text) if not text]
    packed = arrays.aligned_bytes(sum(arrays.round_up(piece.size) for piece in pieces))
    start = 0
    for piece in pieces:
        packed[start : start + piece.size] = piece
        start += arrays.round_up(piece.size)
    return packed


def _unpack(packed: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    stop = 8 + int.from_bytes(packed[:8].tobytes(), "little")
    values = []
    for entry, model in zip(pickle.loads(packed[8:stop].data), like):
        if isinstance(entry, tuple):
            start = arrays.round_up(stop)
            stop = start + int(np.prod(entry, dtype=np.int64)) * model.itemsize
            entry = packed[start:stop].view(model.dtype).reshape(entry)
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
    """Its result is the joined arrays, and then a table of the rows that each worker gave."""

    def __init__(self, values: Sequence[np.ndarray]) -> None:
        values = [np.atleast_1d(value) for value in values]
        agreed = [("operation", "allgather"), *describe_arrays(values, any_length=True)]
        super().__init__(agreed, _pack(values))
        self._values = values

    def execute(self, transport: Transport, notes: Sequence[Any]) -> list[np.ndarray]:
        given = [_unpack(packed, self._values) for packed in super().execute(transport, notes)]
        rows = np.array([[len(value) for value in values] for values in given], np.int64)
        return [*(np.concatenate(parts) for parts in zip(*given)), rows]


def share_object(transport: Transport, value: Any) -> list[Any]:
    """Every worker's `value`, for workers that are known to be at this same point."""
    data = np.frombuffer(pickle.dumps(value, 4), np.uint8)
    sizes = np.full((transport.size, 1), data.size, np.int64)
    transport.share(list(sizes.view(np.uint8)))
    buffers = Exchange((), data).execute(transport, sizes.ravel().tolist())
    return [pickle.loads(buffer.data) for buffer in buffers]
