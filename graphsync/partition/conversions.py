"""Changes a tensor from one layout to another."""

from __future__ import annotations

from typing import Any, Mapping

from graphsync.compat import tf
from graphsync.partition import roles, sizes
from graphsync.partition.layouts import CHIEF, PARTIAL, REPLICATED, Layout
from graphsync.partition.nodes import Out, Unsplittable
from graphsync.partition.sizes import Size
from graphsync.partition.writer import CHIEF_ONLY, EXECUTORS, Writer

# Fed to each worker: the batch's rows, the first of its own, and how many those are.
ROWS, FIRST, COUNT = "rows", "first", "count"
_INT = tf.int32


class Converter:
    def __init__(self, writer: Writer, rows: Size, sample: Mapping[str, int]) -> None:
        self._writer, self._add, self._constant = writer, writer.add, writer.constant
        self._rows, self._sample = rows, sample
        for name in (ROWS, FIRST, COUNT):
            self._add(
                "Placeholder",
                [],
                writer.prefix + name,
                dtype=_INT,
                shape=tf.TensorShape([]).as_proto(),
            )

    def _fed(self, name: str) -> str:
        return self._writer.lift(self._writer.prefix + name, _INT)

    def cast(self, tensor: str, old: Any, new: Any) -> str:
        return tensor if old == new else self._add("Cast", [tensor], SrcT=old, DstT=new)

    def _pack(self, *parts: str) -> str:
        return self._add("Pack", parts, T=_INT, N=len(parts))

    def _factors(self, name: str, layout: Layout | None, dtype: Any) -> str:
        """That number; or for a shape's layout, a vector of ones with it on the split axis."""

        def make() -> str:
            value = self._fed(name)
            if layout is not None:
                places = range(layout.outer or 0)
                value = self._pack(
                    *(value if a == layout.axis else self._constant(1) for a in places)
                )
            return self.cast(value, _INT, dtype)

        return self._writer.outside((name, layout, dtype), dtype, make)

    def rescale(self, size: str, dtype: Any, layout: Layout | None, old: str, new: str) -> str:
        """A size or a shape, for another number of rows. A -1 stays."""
        each = self._add("FloorDiv", [size, self._factors(old, layout, dtype)], T=dtype)
        scaled = self._add("Mul", [each, self._factors(new, layout, dtype)], T=dtype)
        return self._add("Maximum", [scaled, self._constant(-1, dtype)], T=dtype)

    def share_of_rows(self, dtype: Any) -> str:
        def make() -> str:
            parts = [self.cast(self._fed(name), _INT, tf.float64) for name in (COUNT, ROWS)]
            return self.cast(self._add("RealDiv", parts, T=tf.float64), tf.float64, dtype)

        return self._writer.outside(("share", dtype), dtype, make)

    def to_replicated(self, tensor: str, out: Out) -> str:
        layout, dtype = out.layout, out.dtype.base_dtype
        if not roles.is_number(dtype):
            raise Unsplittable(f"{out.node.type} gives what cannot be sent to a worker", out.node)
        if layout.is_partial:
            return self._reduce(tensor, out)
        if layout.is_split:
            return self._gather(tensor, out)
        if layout == CHIEF:
            return self._broadcast(tensor, dtype)
        return self.rescale(tensor, dtype, layout, COUNT, ROWS)

    def from_replicated(self, tensor: str, out: Out, layout: Layout) -> str:
        dtype = out.dtype.base_dtype
        if layout.is_split:
            return self._take_rows(tensor, out, layout)
        if layout == PARTIAL:
            name = self._add("Identity", [tensor], who=CHIEF_ONLY, T=dtype)
            return self._add("ZerosLike", [tensor], name, EXECUTORS, T=dtype)
        return (
            tensor
            if layout in (REPLICATED, CHIEF)
            else self.rescale(tensor, dtype, layout, ROWS, COUNT)
        )

    def _reduce(self, tensor: str, out: Out) -> str:
        dtype = out.dtype.base_dtype
        sent = _INT if dtype == tf.bool else dtype
        nbytes = sent.size * sizes.estimate(sizes.product(out.dims or []), self._sample)
        (total,) = self._writer.collective(
            out.layout.op, [self.cast(tensor, dtype, sent)], [sent], nbytes, not out.context
        )
        return self.cast(total, sent, dtype)

    def _shape(self, tensor: str, dtype: Any) -> str:
        return self._add("Shape", [tensor], T=dtype)

    def _part(self, shape: str, begin: int, end: int) -> str:
        """The product of these sizes."""
        part = self._add(
            "Slice",
            [shape, self._constant([begin]), self._constant([end - begin])],
            T=_INT,
            Index=_INT,
        )
        return self._add("Prod", [part, self._constant(0)], T=_INT)

    def _gather(self, tensor: str, out: Out) -> str:
        layout, dtype, add = out.layout, out.dtype.base_dtype, self._add
        if layout.axis == 0 and layout.outer == 1:
            return self._writer.collective("gather", [tensor], [dtype], 0, False)[0]
        shape, swap = self._shape(tensor, dtype), self._constant([1, 0, 2])
        sides = [self._part(shape, 0, layout.axis), self._part(shape, layout.axis + 1, out.rank)]
        each = add(
            "FloorDiv", [self._part(shape, layout.axis, layout.axis + 1), self._fed(COUNT)], T=_INT
        )
        known = self._constant(layout.outer or layout.inner)
        factors = [known, add("FloorDiv", [each, known], T=_INT)][:: 1 if layout.outer else -1]
        before, after = (add("Mul", pair, T=_INT) for pair in zip(sides, factors))
        mine = add("Reshape", [tensor, self._pack(before, self._fed(COUNT), after)], T=dtype)
        mine = add("Transpose", [mine, swap], T=dtype)
        (rows,) = self._writer.collective("gather", [mine], [dtype], 0, False)
        whole = self.rescale(shape, _INT, layout.local_sizes(out.rank), COUNT, ROWS)
        return add("Reshape", [add("Transpose", [rows, swap], T=dtype), whole], T=dtype)

    def _broadcast(self, tensor: str, dtype: Any) -> str:
        """As a gather to which the others give nothing, for they do not know the shape."""
        add, nothing = self._add, self._constant([0])
        parts = [
            add("Reshape", [tensor, self._constant([-1])], who=CHIEF_ONLY, T=dtype),
            add("Shape", [tensor], who=CHIEF_ONLY, T=dtype),
        ]
        anchor = add("Identity", [tensor], who=EXECUTORS, T=_INT)
        for name, kind in zip(parts, (dtype, _INT)):
            add("Fill", [nothing, self._constant(0, kind), "^" + anchor], name, EXECUTORS, T=kind)
        return add(
            "Reshape", self._writer.collective("gather", parts, [dtype, _INT], 0, False), T=dtype
        )

    def _take_rows(self, tensor: str, out: Out, layout: Layout) -> str:
        """An axis that turns out to be 1 long is being broadcast, and stays."""
        add, constant, dtype = self._add, self._constant, out.dtype.base_dtype
        zero, one, rest = constant(0), constant(1), constant(-1)
        size = self._part(self._shape(tensor, dtype), layout.axis, layout.axis + 1)
        is_one = self.cast(add("Equal", [size, one], T=_INT), tf.bool, _INT)
        places = add("Range", [is_one, size, one])
        outer, inner = (
            (constant(layout.outer), rest) if layout.outer else (rest, constant(layout.inner))
        )
        places = add("Reshape", [places, self._pack(outer, self._fed(ROWS), inner)], T=_INT)
        bounds = self._pack(zero, self._fed(FIRST), zero), self._pack(rest, self._fed(COUNT), rest)
        places = add("Slice", [places, *bounds], T=_INT, Index=_INT)
        places = add("Reshape", [places, constant([-1])], T=_INT)
        places = add("ConcatV2", [places, add("Range", [zero, is_one, one]), zero], T=_INT, N=2)
        types = {"Tparams": dtype, "Tindices": _INT, "Taxis": _INT}
        return add("GatherV2", [tensor, places, constant(layout.axis)], **types)
