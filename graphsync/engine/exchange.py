"""Gives every worker each worker's bytes. The collectives that do no arithmetic build on it."""

from __future__ import annotations

import math
import pickle
from typing import Any, Sequence, Tuple

import cloudpickle
import numpy as np

from graphsync.engine.request import Transfer
from graphsync.transport.base import NOTHING, Transport
from graphsync.util import arrays

_Prepared = Tuple[Sequence[np.ndarray], np.ndarray]  # The values, and the bytes that go out.


class Exchange(Transfer):
    """A transfer in which each worker gives some bytes, and gets those of all workers."""

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """The bytes that this worker gives."""
        return NOTHING

    def incoming(
        self, transport: Transport, values: Sequence[np.ndarray], received: list[np.ndarray]
    ) -> list[np.ndarray]:
        """The results, from the bytes of every worker."""
        return received

    def prepare(self, values: Sequence[np.ndarray]) -> _Prepared:
        return values, self.outgoing(values)

    def payload(self, prepared: _Prepared, room: int) -> bytes | int:
        data = prepared[1]
        return data.tobytes() if data.size <= room else data.size

    def execute(
        self, transport: Transport, prepared: _Prepared, payloads: Sequence[bytes | int]
    ) -> list[np.ndarray]:
        values, data = prepared
        return self.incoming(transport, values, _share(transport, data, payloads))


def _share(
    transport: Transport, data: np.ndarray, payloads: Sequence[bytes | int]
) -> list[np.ndarray]:
    """Every worker's bytes. Its payload has either those, or else their number."""
    buffers = [NOTHING if isinstance(p, bytes) else arrays.aligned_bytes(p) for p in payloads]
    if buffers[transport.rank].size:
        buffers[transport.rank] = data
    transport.share(buffers)
    return [
        np.frombuffer(bytearray(payload), np.uint8) if payload and not buffer.size else buffer
        for payload, buffer in zip(payloads, buffers)
    ]


def pickled(value: object) -> np.ndarray:
    return np.frombuffer(cloudpickle.dumps(value, 4), np.uint8)


def share_object(transport: Transport, value: object) -> list[Any]:
    """Every worker's `value`, for workers that are known to be at this same point."""
    data = pickled(value)
    sizes = np.full((transport.size, 1), data.size, np.int64)
    transport.share(list(sizes.view(np.uint8)))
    return [pickle.loads(buffer.data) for buffer in _share(transport, data, sizes.ravel().tolist())]


def pack(values: Sequence[np.ndarray], below_bytes: float = math.inf) -> np.ndarray:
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


def unpack(packed: np.ndarray, like: Sequence[np.ndarray]) -> list[Any]:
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
