"""Builds the nodes that change a tensor from one layout to another."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from graphsync.compat import tf
from graphsync.partition import cost, layouts, sizes
from graphsync.partition.layouts import ALL_ELEMENTS, JOIN, ON_CHIEF, SUM, Layout, Partial, Split
from graphsync.partition.lowering.numbers import Measure, Numbers
from graphsync.partition.lowering.writer import Who, Writer
from graphsync.partition.rules.op import Fact
from graphsync.partition.rules.worker import Ref
from graphsync.partition.sizes import Size


class Relayouts:
    def __init__(self, writer: Writer, numbers: Numbers) -> None:
        self._writer, self._numbers, self._op = writer, numbers, writer.op

    def convert(
        self, tensor: Ref, fact: Fact, source: Layout, target: Layout, bucket_key: Any
    ) -> Ref:
        nbytes = cost.bytes_of(fact, tensor.dtype.base_dtype)
        if isinstance(target, Split) and target.axis == ALL_ELEMENTS:
            flat = self._op("Reshape", tensor, [-1])
            return self._writer.collective("scatter", [flat], nbytes, bucket_key)[0]
        if source == JOIN:
            return self._writer.collective("gather", [tensor])[0]
        if isinstance(source, Partial):
            return self._reduce(tensor, source.reduction, nbytes, bucket_key)
        if isinstance(source, Split):
            return self._gather(tensor, len(fact.dims or ()), source)
        if source is ON_CHIEF:
            return self.broadcast(tensor)
        if isinstance(target, Split):
            return self.take_own(tensor, fact.dims or (), target)
        if target == SUM:
            result = self._op("Identity", tensor, who=Who.CHIEF)
            return self._op("ZerosLike", tensor, name=result.name, who=Who.EXECUTORS)
        return tensor  # The chief has what is replicated.

    def _reduce(self, tensor: Ref, reduction: str, nbytes: int, bucket_key: Any) -> Ref:
        dtype = tensor.dtype.base_dtype
        sent = self._writer.cast(tensor, tf.int32 if dtype == tf.bool else dtype)
        (total,) = self._writer.collective(reduction, [sent], nbytes, bucket_key)
        return self._writer.cast(total, dtype)

    def broadcast(self, tensor: Ref) -> Ref:
        """As a gather to which the others give nothing, for they do not know the shape."""
        op, writer = self._op, self._writer
        parts = [op("Reshape", tensor, [-1], who=Who.CHIEF), op("Shape", tensor, who=Who.CHIEF)]
        anchor = op("Identity", Ref(tensor.name, tf.int32), who=Who.EXECUTORS)
        for part in parts:
            zero = writer.constant(0, part.dtype)
            op("Fill", [0], zero, name=part.name, who=Who.EXECUTORS, after=[anchor.name])
        return op("Reshape", *writer.collective("gather", parts))

    def _product(self, factors: Sequence[Ref]) -> Ref:
        return functools.reduce(functools.partial(self._op, "Mul"), factors)

    def _around(self, lengths: Sequence[Ref], layout: Split, middle: Ref) -> tuple[Ref, Ref]:
        """How many elements lie before and after the factor, which is `middle` long here."""
        outer, inner = (
            None if side is None else self._numbers.get(Measure.TOTAL, side)
            for side in (layout.outer, layout.inner)
        )
        if outer is None or inner is None:
            known: Any = outer or inner
            rest = self._op("FloorDiv", lengths[layout.axis], self._op("Mul", middle, known))
            outer, inner = outer or rest, inner or rest
        return (
            self._product([*lengths[: layout.axis], outer]),
            self._product([inner, *lengths[layout.axis + 1 :]]),
        )

    def _gather(self, tensor: Ref, rank: int, layout: Split) -> Ref:
        op, writer = self._op, self._writer
        if layout.axis == 0 and layout.outer == 1:
            return writer.collective("gather", [tensor])[0]
        shape, count = op("Shape", tensor), self._numbers.get(Measure.COUNT, layout.factor)
        before, after = self._around(writer.outputs("Unpack", shape, num=rank), layout, count)
        mine = op("Transpose", op("Reshape", tensor, op("Pack", before, count, after)), [1, 0, 2])
        (rows,) = writer.collective("gather", [mine])
        whole = self._numbers.to_whole(shape, [layout.axis], rank, layout.factor)
        return op("Reshape", op("Transpose", rows, [1, 0, 2]), whole)

    def take_own(self, tensor: Ref, dims: Sequence[Size], layout: Split) -> Ref:
        """It fails unless the axis has the layout's factors, or is 1 long and being broadcast."""
        op, writer, length = self._op, self._writer, dims[layout.axis]
        measures = Measure.TOTAL, Measure.FIRST, Measure.COUNT
        total, first, count = (self._numbers.get(each, layout.factor) for each in measures)
        lengths = writer.outputs("Unpack", op("Shape", tensor), num=len(dims))
        if sizes.may_be(length, 1) and layouts.cut_like(dims, layout) is None:
            # `is_cut` is 0 for a length of 1, and otherwise 1. The axis is then taken as one part.
            is_cut = op("Square", op("Sub", op("Minimum", lengths[layout.axis], 2), 1))
            given = lengths[layout.axis]
            lengths[layout.axis] = op("Mul", given, is_cut)
            before, after = self._around(lengths, layout, total)
            rest = self._product(
                [writer.constant(1), *lengths[: layout.axis], *lengths[layout.axis + 1 :]]
            )
            lengths[layout.axis] = given

            def unless_broadcast(value: Ref, otherwise: Ref | int) -> Ref:
                return op("Add", op("Mul", op("Sub", value, otherwise), is_cut), otherwise)

            before, after = unless_broadcast(before, 1), unless_broadcast(after, rest)
            total, first, count = map(unless_broadcast, (total, first, count), (1, 0, 1))
        else:
            before, after = self._around(lengths, layout, total)
        parts = op("Reshape", tensor, op("Pack", before, total, after))
        mine = op("Slice", parts, op("Pack", 0, first, 0), op("Pack", -1, count, -1))
        lengths[layout.axis] = op("Mul", op("FloorDiv", lengths[layout.axis], total), count)
        return op("Reshape", mine, op("Pack", *lengths))
