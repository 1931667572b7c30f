"""The arrays that a worker keeps between the segments of a step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import numpy as np

from graphsync.partition.lowering.crossing import SAMPLED_ELEMENTS, Crossing, Read, Slot

_REDUCTIONS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


class Turn(NamedTuple):
    """Which of a worker's parts a segment is run for. One that runs once has part 0."""

    part: int = 0
    is_first: bool = True  # Of its pass.
    is_last: bool = True
    begins_step: bool = True


class Kept:
    def __init__(self) -> None:
        self._arrays: dict[Slot, dict[int, np.ndarray]] = {}  # By part.
        self._shared: dict[Slot, np.ndarray] = {}  # Those that serve all parts.
        # If it is not None, it gets some elements of all that the parts have contributed.
        self.samples: dict[Slot, np.ndarray] | None = None

    def clear(self) -> None:
        self._arrays, self._shared = {}, {}

    def feeds(self, crossing: Crossing, turn: Turn) -> list[np.ndarray]:
        """For the `placeholders` of the crossing. It lets go of what is read for the last time."""
        if turn.begins_step:
            self.clear()
        arrays = [self._read(read, turn, crossing.is_per_part) for read in crossing.reads]
        return [np.array(turn.is_first), *arrays]

    def _read(self, read: Read, turn: Turn, is_per_part: bool) -> np.ndarray:
        slot = read.slot
        if slot in self._shared:
            return self._shared.pop(slot) if read.is_last and turn.is_last else self._shared[slot]
        if is_per_part:
            arrays = self._arrays[slot]
            return arrays.pop(turn.part) if read.is_last else arrays[turn.part]
        arrays = self._arrays.pop(slot) if read.is_last else self._arrays[slot]
        return _combined(arrays, read.reduction) if read.reduction else arrays[0]

    def store(self, crossing: Crossing, turn: Turn, fetched: Sequence[Any]) -> None:
        for keep, array in zip(crossing.keeps, map(as_array, fetched)):
            if not crossing.is_per_part:
                self._shared[keep.slot] = array
            elif self.samples is not None or not keep.is_sample:
                self._arrays.setdefault(keep.slot, {})[turn.part] = array
            if self.samples is not None and keep.compared_as and turn.is_last:
                whole = _combined(self._arrays[keep.slot], keep.compared_as).ravel()
                self.samples[keep.slot] = whole[
                    :: whole.size // (2 * SAMPLED_ELEMENTS) * 2 + 1
                ].copy()


def as_array(value: Any) -> np.ndarray:
    """What a Session has fetched, as it can be fed. NumPy would cut a string's final zeros."""
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def _combined(by_part: dict[int, np.ndarray], reduction: str) -> np.ndarray:
    arrays = [by_part[part] for part in sorted(by_part)]
    if reduction == "join":
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return np.asarray(functools.reduce(_REDUCTIONS[reduction], arrays))
