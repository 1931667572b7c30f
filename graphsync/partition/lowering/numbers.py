"""The numbers that are fed to a worker with each run, and the arithmetic on sizes that uses them.

It is all in int32, which TensorFlow keeps on the host even for a GPU, so no size waits for a card.
"""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from graphsync.compat import tf
from graphsync.ops import reducescatter
from graphsync.partition import sizes
from graphsync.partition.layouts import Position
from graphsync.partition.lowering.writer import Writer
from graphsync.partition.rules.worker import Ref
from graphsync.partition.sizes import Size, Symbol


class Measure(enum.Enum):
    """A number about a size, or about the worker. Shares are cut as by a reduce-scatter."""

    TOTAL = "the size itself"
    FIRST = "where this part's run of it begins"
    COUNT = "how long that run is"
    FIRST_OF_SHARE = "where this worker's share of it begins"
    COUNT_OF_SHARE = "how long that share is"
    RANK = "this worker's rank"
    WORKERS = "the number of workers"


class Number(NamedTuple):
    measure: Measure
    size: Size

    def value(self, given: Mapping[Symbol, int], position: Position) -> int:
        if self.measure is Measure.RANK:
            return position.rank
        if self.measure is Measure.WORKERS:
            return position.size
        total = sizes.evaluate(self.size, given)
        if self.measure is Measure.TOTAL:
            return total
        if self.measure in (Measure.FIRST, Measure.COUNT):
            first, end = position.bounds(total)
        else:
            first, end = reducescatter.bounds(total, position.rank, position.size)
        return first if self.measure in (Measure.FIRST, Measure.FIRST_OF_SHARE) else end - first


def values_of(
    numbers: Sequence[Number], given: Mapping[Symbol, int], position: Position
) -> np.ndarray:
    return np.array([number.value(given, position) for number in numbers], np.int32)


class Numbers:
    def __init__(self, writer: Writer) -> None:
        self.fed: list[Number] = []  # In the order of the vector that is fed to `placeholder`.
        self.placeholder = writer.placeholder(tf.int32, [None])
        self._writer = writer

    def get(self, measure: Measure, size: Size) -> Ref:
        writer, number = self._writer, Number(measure, size)
        if measure is Measure.TOTAL and isinstance(size, int):
            return writer.constant(size)

        def make() -> Ref:
            place = len(self.fed)
            self.fed.append(number)
            return writer.op(
                "StridedSlice", self.placeholder, [place], [place + 1], [1], shrink_axis_mask=1
            )

        return writer.outside(number, make)

    def share(self, factor: Size, dtype: tf.DType) -> Ref:
        """The fraction of that factor which this worker has."""
        writer = self._writer

        def make() -> Ref:
            parts = [self.get(measure, factor) for measure in (Measure.COUNT, Measure.TOTAL)]
            return writer.cast(
                writer.op("RealDiv", *(writer.cast(p, tf.float64) for p in parts)), dtype
            )

        return writer.outside(("share", factor, dtype), make)

    def to_own(self, vector: Ref, entries: Sequence[int], length: int, factor: Size) -> Ref:
        """Scales those entries of a vector of sizes to this worker's part. A -1 stays."""
        return self._scaled(vector, entries, length, factor, Measure.TOTAL, Measure.COUNT)

    def to_whole(self, vector: Ref, entries: Sequence[int], length: int, factor: Size) -> Ref:
        """The reverse of `to_own`. With no `entries`, it scales a scalar."""
        return self._scaled(vector, entries, length, factor, Measure.COUNT, Measure.TOTAL)

    def _scaled(
        self,
        vector: Ref,
        entries: Sequence[int],
        length: int,
        factor: Size,
        old: Measure,
        new: Measure,
    ) -> Ref:
        writer, dtype = self._writer, vector.dtype.base_dtype

        def on_entries(measure: Measure) -> Ref:
            def make() -> Ref:
                number = self.get(measure, factor)
                if entries:
                    number = writer.op(
                        "Pack", *(number if p in entries else 1 for p in range(length))
                    )
                with writer.placed((), _device_for(dtype)):
                    return writer.cast(number, dtype)

            return writer.outside((measure, factor, tuple(entries), length, dtype), make)

        with writer.placed(writer.frames, _device_for(dtype)):
            scaled = writer.op(
                "Mul", writer.op("FloorDiv", vector, on_entries(old)), on_entries(new)
            )
            return writer.op("Maximum", scaled, writer.constant(-1, dtype))


def _device_for(dtype: tf.DType) -> str:
    return "" if dtype == tf.int32 else "/device:CPU:0"
