"""Ops that arrange the same elements differently, or repeat them."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from graphsync.partition import sizes
from graphsync.partition.rules.op import Op, Unknown, axis_in
from graphsync.partition.rules.table import Factors, Merged, Part, Sizes, rule, sized
from graphsync.partition.rules.worker import Ref, Worker
from graphsync.partition.sizes import Size


def _new_shape(op: Op) -> list[Size | None]:
    shape = [None if sizes.may_be(size, -1) else size for size in op.value(1)]
    others = sizes.product(size for size in shape if size is not None)
    # TensorFlow has a rule of its own for a -1 beside a 0.
    if shape.count(None) == 1 and op.inputs[0].dims is not None and sizes.least(others):
        shape[shape.index(None)] = sizes.divide(sizes.product(op.dims(0)), others)
    return shape


def _shared_factors(old: Sequence[Size], new: Sequence[Size | None]) -> Iterator[tuple[Any, ...]]:
    """Yields, from the front, the factors that two shapes of one tensor are sure to share.

    For each: its size, and in either shape its axis and the factors before and after it there.
    """
    rests: list[Any] = [list(old), list(new)]
    axes = [0, 0]
    befores: list[Size] = [1, 1]
    while True:
        for side in (0, 1):
            while axes[side] < len(rests[side]) and rests[side][axes[side]] == 1:
                axes[side], befores[side] = axes[side] + 1, 1
        left = [rest[axis] for rest, axis in zip(rests, axes) if axis < len(rest)]
        if len(left) < 2 or None in left or 0 in left:
            return
        size = sizes.common_factor(*left)
        if size == 1:
            return
        afters = [sizes.divide(each, size) for each in left]
        yield (size, *zip(axes, befores, afters))
        for side in (0, 1):
            rests[side][axes[side]] = afters[side]
            befores[side] = sizes.times(befores[side], size)
        if 1 not in afters:
            return


@rule("Reshape")
def reshape(op: Op) -> Factors:
    new = _new_shape(op)
    if op.inputs[0].dims is None:
        return Factors([], [list(map(sized, new))])
    shapes: list[Sequence[Any]] = [op.dims(0), new]
    parts: list[list[list[Part]]] = [[[] for _ in shape] for shape in shapes]
    for number, (size, *places) in enumerate(_shared_factors(*shapes)):
        for side, (axis, outer, inner) in enumerate(places):
            parts[side][axis].append(Part(("front", number), size, outer, inner))
    for number, (size, *places) in enumerate(_shared_factors(shapes[0][::-1], new[::-1])):
        for side, (axis, inner, outer) in enumerate(places):
            parts[side][-1 - axis].append(Part(("back", number), size, outer, inner))
    data, result = (list(map(Merged, shape, own)) for shape, own in zip(shapes, parts))
    return Factors([data, Sizes(result)], [result], linear=1)


@rule("Transpose ConjugateTranspose")
def transpose(op: Op) -> Factors:
    order = op.axes(1, len(op.value(1)))
    return Factors([range(len(order))], [order], linear=1)


@rule("ExpandDims")
def expand_dims(op: Op) -> Factors:
    data = op.labels(0)
    axis = op.axis(1, len(data) + 1)
    return Factors([data], [[*data[:axis], sized(1), *data[axis:]]], linear=1)


@rule("Squeeze")
def squeeze(op: Op) -> Factors:
    dims = op.dims(0)
    gone = [axis_in(axis, len(dims)) for axis in op.attr("squeeze_dims")]
    if not gone:
        if any(size != 1 and sizes.may_be(size, 1) for size in dims):
            raise Unknown
        gone = [axis for axis, size in enumerate(dims) if size == 1]

    def local(worker: Worker, data: Ref) -> list[Ref]:
        """Squeezes named axes only, as a worker may have a single row."""
        return worker.original(data, squeeze_dims=gone) if gone else [data]

    result = [axis for axis in op.labels(0) if axis not in gone]
    return Factors([op.labels(0)], [result], gone, linear=1, local=dict.fromkeys(result, local))


@rule("Pack")
def pack(op: Op) -> Factors:
    data = op.labels(0)
    axis = axis_in(op.attr("axis"), len(data) + 1)
    return Factors([data] * len(op.inputs), [[*data[:axis], sized(len(op.inputs)), *data[axis:]]])


@rule("Unpack")
def unpack(op: Op) -> Factors:
    data = op.labels(0)
    gone = axis_in(op.attr("axis"), len(data))
    return Factors([data], [[axis for axis in data if axis != gone]] * op.output_count, [gone])


@rule("Tile")
def tile(op: Op) -> Factors:
    """An axis of the result is the number of copies times the axis of the data."""
    dims, result = op.dims(0), []
    for axis, (length, count) in enumerate(zip(dims, op.value(1, len(dims)))):
        # So a sum's gradient says 1. It is 0 only if the axis is empty anyway.
        if count == sizes.floor_divide(length, sizes.maximum(length, 1)):
            count = 1
        parts = [Part(axis, length, outer=count), Part(("copies", axis), count, inner=length)]
        result.append(Merged(sizes.times(count, length), parts))
    return Factors([op.labels(0), Sizes([("copies", axis) for axis in op.labels(0)])], [result])
