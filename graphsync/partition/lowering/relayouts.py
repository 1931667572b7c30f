"""Builds the nodes that change a tensor from one layout to another."""

from __future__ import annotations

import functools
from typing import Any, Hashable, Sequence

from graphsync.compat import tf
from graphsync.partition import cost, layouts, sizes
from graphsync.partition.layouts import JOIN, ON_CHIEF, SUM, Layout, Partial, Share, Split
from graphsync.partition.lowering.numbers import Measure, Numbers
from graphsync.partition.lowering.shares import Shares
from graphsync.partition.lowering.writer import Who, Writer
from graphsync.partition.rules.op import Fact
from graphsync.partition.rules.worker import Ref
from graphsync.partition.sizes import Size


class Relayouts:
    def __init__(
        self, writer: Writer, numbers: Numbers, shares: Shares, is_first: Ref | None
    ) -> None:
        self._writer, self._numbers, self._op = writer, numbers, writer.op
        self._shares, self._is_first = shares, is_first

    def convert(
        self, tensor: Ref, fact: Fact, source: Layout, target: Layout, bucket_key: Hashable
    ) -> Ref:
        if isinstance(source, Share):
            return self._shares.gather(tensor, source, bucket_key)
        if isinstance(target, Share):
            if source == SUM:
                return self._shares.scatter(tensor, target, bucket_key)
            return self._shares.take(tensor, target)
        if isinstance(source, (Split, Partial)):
            sent = self.outgoing(tensor, fact, source)
            return self.incoming(sent, tensor.dtype, fact, source, bucket_key)
        if source is ON_CHIEF:
            return self.broadcast(tensor)
        if isinstance(target, Split):
            return self.take_own(tensor, fact.dims or (), target)
        if target == SUM:
            return self._as_only_term(tensor)
        return tensor  # The chief has what is replicated.

    def _as_only_term(self, tensor: Ref) -> Ref:
        """A whole tensor as a sum, in which all terms but the chief's first are zeros."""
        op = self._op
        if self._is_first is None:
            result = op("Identity", tensor, who=Who.CHIEF)
        else:
            is_first, zeros = self._writer.lift(self._is_first), op("ZerosLike", tensor)
            result = op("Select", is_first, tensor, zeros, who=Who.CHIEF)
        return op("ZerosLike", tensor, name=result.name, who=Who.EXECUTORS)

    def outgoing_dtypes(self, dtype: tf.DType, source: Layout) -> list[tf.DType]:
        dtype = dtype.base_dtype
        if isinstance(source, Split):
            return [dtype] if _is_by_first_axis(source) else [dtype, tf.int32]
        return [tf.int32 if dtype == tf.bool and source != JOIN else dtype]

    def outgoing(self, tensor: Ref, fact: Fact, source: Layout) -> list[Ref]:
        """What a worker gives, to make a tensor whole. If it is transposed, the shape follows."""
        op, writer = self._op, self._writer
        if not isinstance(source, Split) or _is_by_first_axis(source):
            return [writer.cast(tensor, self.outgoing_dtypes(tensor.dtype, source)[0])]
        rank = len(fact.dims or ())
        shape, count = op("Shape", tensor), self._numbers.get(Measure.COUNT, source.factor)
        before, after = self._around(writer.outputs("Unpack", shape, num=rank), source, count)
        mine = op("Transpose", op("Reshape", tensor, op("Pack", before, count, after)), [1, 0, 2])
        return [mine, self._numbers.to_whole(shape, [source.axis], rank, source.factor)]

    def incoming(
        self, sent: Sequence[Ref], dtype: tf.DType, fact: Fact, source: Layout, bucket_key: Hashable
    ) -> Ref:
        """The whole tensor, from what `outgoing` has given on every worker."""
        writer = self._writer
        if isinstance(source, Partial) and source != JOIN:
            nbytes = cost.bytes_of(fact, dtype.base_dtype)
            (total,) = writer.collective(source.reduction, sent, nbytes, bucket_key)
            return writer.cast(total, dtype.base_dtype)
        (rows,) = writer.collective("gather", sent[:1])
        if len(sent) == 1:
            return rows
        return self._op("Reshape", self._op("Transpose", rows, [1, 0, 2]), sent[1])

    def broadcast(self, tensor: Ref) -> Ref:
        """Broadcasts by a gather to which the others, who lack the shape, give nothing."""
        op, writer = self._op, self._writer
        if writer.is_alone:
            return tensor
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

    def take_own(self, tensor: Ref, dims: Sequence[Size], layout: Split) -> Ref:
        """A worker's part of a whole tensor.

        It fails unless the axis has the layout's factors, or is 1 long and being broadcast.
        """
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


def _is_by_first_axis(layout: Split) -> bool:
    return layout.axis == 0 and layout.outer == 1
