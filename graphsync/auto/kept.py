"""What a worker keeps between the segments of a step: numbers in arrays, and tensors' handles."""

from __future__ import annotations

import functools
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, SessionCallable, tf
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.operands import as_array
from graphsync.partition.lowering.crossing import SAMPLED_ELEMENTS, Crossing, Read, Slot

_REDUCTIONS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


class Turn(NamedTuple):
    """Which of a worker's parts a segment is run for. One that runs once has part 0."""

    part: int = 0
    is_first: bool = True  # Of its pass.
    is_last: bool = True
    begins_step: bool = True
    is_tight: bool = False  # Whether it fits only if malloc leaves no gaps.


class Kept:
    """The values that one worker holds between the segments of a step."""

    def __init__(self, sess: BaseSession) -> None:
        self._sess = sess
        self._arrays: dict[Slot, dict[int, np.ndarray]] = {}  # By part.
        self._shared: dict[Slot, np.ndarray] = {}  # Those that serve all parts.
        self._delete: SessionCallable | None = None
        # If it is not None, it gets some elements of all that the parts have contributed.
        self.samples: dict[Slot, np.ndarray] | None = None

    def clear(self) -> None:
        arrays, shared, self._arrays, self._shared = self._arrays, self._shared, {}, {}
        self._free([*shared.values(), *(each for own in arrays.values() for each in own.values())])

    def _free(self, arrays: Iterable[np.ndarray]) -> None:
        for handle in [array.item() for array in arrays if array.dtype == object]:
            if self._delete is None:
                nodes = Extension()
                fed = nodes.add("Placeholder", [], "", dtype=tf.string)
                deletion = nodes.add("DeleteSessionTensor", [fed], "/device:CPU:0")
                compat.extend_session(self._sess, nodes.graph_def)
                self._delete = extension.make_callable(self._sess, [fed], targets=[deletion])
            self._delete(as_array(handle))

    def feeds(self, crossing: Crossing, turn: Turn) -> list[np.ndarray]:
        """The values for the `placeholders` of the crossing."""
        if turn.begins_step:
            self.clear()
        arrays = [self._read(read, turn, crossing.is_per_part) for read in crossing.reads]
        return [np.array(turn.is_first), *arrays]

    def _read(self, read: Read, turn: Turn, is_per_part: bool) -> np.ndarray:
        if read.slot in self._shared:
            return self._shared[read.slot]
        arrays = self._arrays[read.slot]
        if is_per_part:
            return arrays[turn.part]
        return _combined(arrays, read.reduction) if read.reduction else arrays[0]

    def _forget(self, read: Read, turn: Turn, is_per_part: bool) -> list[np.ndarray]:
        """What has been read for the last time."""
        if read.slot in self._shared:
            return [self._shared.pop(read.slot)] if turn.is_last else []
        if is_per_part:
            return [self._arrays[read.slot].pop(turn.part)]
        return list(self._arrays.pop(read.slot).values())

    def store(self, crossing: Crossing, turn: Turn, fetched: Sequence[Any]) -> None:
        """Keeps what a run of the segment has made, and frees what it was the last to read."""
        for read in crossing.reads:
            if read.is_last:
                self._free(self._forget(read, turn, crossing.is_per_part))
        for keep, array in zip(crossing.keeps, map(as_array, fetched)):
            if not crossing.is_per_part:
                self._shared[keep.slot] = array
            elif self.samples is not None or not keep.is_sample:
                self._arrays.setdefault(keep.slot, {})[turn.part] = array
            if self.samples is not None and keep.compared_as and turn.is_last:
                whole = _combined(self._arrays[keep.slot], keep.compared_as).ravel()
                odd_stride = whole.size // (2 * SAMPLED_ELEMENTS) * 2 + 1
                self.samples[keep.slot] = whole[::odd_stride].copy()


def _combined(by_part: dict[int, np.ndarray], reduction: str) -> np.ndarray:
    arrays = [by_part[part] for part in sorted(by_part)]
    if reduction == "join":
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return np.asarray(functools.reduce(_REDUCTIONS[reduction], arrays))
