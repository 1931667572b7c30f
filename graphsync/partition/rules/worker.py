"""What a rule can use to build one worker's part of an op."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from graphsync.compat import tf


class Ref(NamedTuple):
    """A tensor of the plan."""

    name: str
    dtype: tf.DType


class Worker(abc.ABC):
    """Its lengths and offsets are int32 scalars, along the label that is split."""

    @abc.abstractmethod
    def op(self, op_type: str, *inputs: Ref | int | list[int], **attrs: Any) -> Ref:
        """Adds an op, and returns its first output. Plain numbers become int32 constants."""

    @abc.abstractmethod
    def outputs(self, op_type: str, *inputs: Ref, **attrs: Any) -> list[Ref]:
        """Adds an op, and returns all its outputs."""

    @abc.abstractmethod
    def original(self, *inputs: Ref, **attrs: Any) -> list[Ref]:
        """Adds the op that is being split, with these inputs, and with these attributes changed."""

    @abc.abstractmethod
    def constant(self, value: Any, dtype: tf.DType) -> Ref: ...

    @abc.abstractmethod
    def share(self, dtype: tf.DType) -> Ref:
        """The fraction of the label's length that this worker has."""

    @abc.abstractmethod
    def run(self) -> tuple[Ref, Ref, Ref]:
        """This worker's first place, its number of places, and the number on all workers.

        The label must be `contiguous`.
        """

    def cast(self, value: Ref, dtype: tf.DType) -> Ref:
        return value if value.dtype == dtype else self.op("Cast", value, DstT=dtype)

    def own_places(self, ids: Ref) -> tuple[Ref, Ref]:
        """Places along the label, counted from this worker's first; and which of them it has."""
        first, count, _ = (self.cast(each, ids.dtype) for each in self.run())
        places = self.op("Sub", ids, first)
        is_reached = self.op("GreaterEqual", places, self.constant(0, ids.dtype))
        return places, self.op("LogicalAnd", is_reached, self.op("Less", places, count))

    def own_part(self, vector: Ref) -> Ref:
        """This worker's run of a replicated vector along the label."""
        first, count, _ = self.run()
        return self.op("Slice", vector, self.op("Pack", first), self.op("Pack", count))

    def own_entries(self, indices: Ref, values: Ref, column: int, rank: int) -> tuple[Ref, Ref]:
        """This worker's entries of a sparse tensor with the label in that index column."""
        _, is_own = self.own_places(self.op("GatherV2", indices, column, 1))
        chosen = self.op("Reshape", self.op("Where", is_own), [-1])
        indices, values = (self.op("GatherV2", each, chosen, 0) for each in (indices, values))
        return self.op("Sub", indices, self.offset(column, rank)), values

    def offset(self, column: int, rank: int) -> Ref:
        """An int64 index, with this worker's first place in that column."""
        unit = [int(each == column) for each in range(rank)]
        return self.cast(self.op("Mul", self.run()[0], unit), tf.int64)

    def spread(self, values: Ref, axes: int) -> Ref:
        """`values` with so many more axes at the end, each 1 long."""
        for _ in range(axes):
            values = self.op("ExpandDims", values, -1)
        return values
