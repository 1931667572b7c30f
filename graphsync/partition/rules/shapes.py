"""Ops that arrange the same elements differently, or repeat them."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.partition import sizes
from graphsync.partition.layouts import REPLICATED, Choice, Layout
from graphsync.partition.nodes import Node
from graphsync.partition.rules.table import MERGING_RULES, Axes, Sizes, axes, labels, rule
from graphsync.partition.sizes import Size, divide, is_known, product, times


def _new_shape(op: Node) -> list[Size]:
    data, shape = op.inputs[0].dims, list(op.inputs[1].value)
    missing = None if data is None else divide(product(data), times(-1, product(shape)))
    return [missing if size == -1 else size for size in shape]


@rule("Reshape")
def reshape(op: Node) -> Axes:
    """The leading axes that stay as they are."""
    old, new = op.inputs[0].dims, _new_shape(op)
    kept = 0
    while old is not None and kept < min(len(old), len(new)) and old[kept] == new[kept]:
        kept += 1
    data = old and [axis if axis < kept else None for axis in range(len(old))]
    result = range(len(new))
    return Axes([data, Sizes(result)], [result], result[kept:], dict(enumerate(new)), linear=1)


def _factors(layout: Layout, size: Size, rows: Size) -> tuple[Size, Size]:
    """The outer and the inner one, as sizes."""
    outer, inner = layout.outer, layout.inner
    return (
        outer or divide(size, times(rows, inner)),
        inner or divide(size, times(rows, outer)),
    )


def _split(axis: int, outer: Size, inner: Size) -> Layout | None:
    known = [factor if is_known(factor) else None for factor in (outer, inner)]
    return Layout("split", axis, known[0], known[1]) if any(known) else None


@rule("Reshape", MERGING_RULES)
def reshape_rows(op: Node, rows: Size) -> Choice | None:
    """The elements before and after a row stay as many. So one side tells where the rows go."""
    data, layout = op.inputs[0], op.inputs[0].layout
    if not layout.is_split or op.inputs[1].value is None:
        return None
    outer, inner = _factors(layout, data.dims[layout.axis], rows)
    before = product([*data.dims[: layout.axis], outer])
    after = product([inner, *data.dims[layout.axis + 1 :]])
    new = _new_shape(op)
    for axis, size in enumerate(new):
        outer, inner = divide(before, product(new[:axis])), divide(after, product(new[axis + 1 :]))
        outer, inner = _factors(Layout("split", axis, outer, inner), size, rows)
        found = _split(axis, outer, inner)
        if outer and inner and found is not None:
            return Choice([layout, found.local_sizes(len(new))], [found])
    return None


@rule("Transpose")
def transpose(op: Node) -> Axes:
    order = axes(op.inputs[1], len(op.inputs[1].value))
    return Axes([range(len(order))], [order], linear=1)


def _with_new_axis(data: Sequence[Any], axis: int) -> list[Any]:
    axis %= len(data) + 1
    return [*data[:axis], "new", *data[axis:]]


@rule("ExpandDims")
def expand_dims(op: Node) -> Axes:
    data = labels(op.inputs[0])
    result = _with_new_axis(data, *axes(op.inputs[1], len(data) + 1))
    return Axes([data], [result], ["new"], {"new": 1}, linear=1)


@rule("Squeeze")
def squeeze(op: Node) -> Axes | None:
    """It has to name its axes, as a worker may have a single row."""
    dims = op.inputs[0].dims
    gone = [axis % len(dims) for axis in op.attr("squeeze_dims")]
    if not gone:
        gone = [axis for axis, size in enumerate(dims) if size == 1]
        if not gone or not all(size == 1 or sizes.exceeds_one(size) for size in dims):
            return None
    result = [axis for axis in range(len(dims)) if axis not in gone]
    return Axes([range(len(dims))], [result], gone, linear=1, attrs={"squeeze_dims": gone})


@rule("Pack")
def pack(op: Node) -> Axes:
    data = labels(op.inputs[0])
    result = _with_new_axis(data, op.attr("axis"))
    return Axes([data] * len(op.inputs), [result], ["new"], {"new": len(op.inputs)})


@rule("Unpack")
def unpack(op: Node) -> Axes:
    data = labels(op.inputs[0])
    gone = data[op.attr("axis")]
    return Axes([data], [[axis for axis in data if axis != gone]] * len(op.dtypes), [gone])


def _but(rank: int, axis: int, label: Any = None) -> list[Any]:
    return [label if each == axis else each for each in range(rank)]


@rule("ConcatV2")
def concat(op: Node) -> Axes:
    *parts, along = op.inputs
    (axis,), total = axes(along, parts[0].rank), 0
    for part in parts:
        total = sizes.plus(total, part.dims[axis])
    rank = parts[0].rank
    return Axes([_but(rank, axis)] * len(parts), [_but(rank, axis, "all")], ["all"], {"all": total})


@rule("ConcatV2", MERGING_RULES)
def concat_rows(op: Node, rows: Size) -> Choice | None:
    """Batches that are joined, such as the steps of an RNN, add up their outer factors."""
    *parts, along = op.inputs
    first = next((part for part in parts if part.layout.is_split), None)
    if first is None or along.value is None or not is_known(along.value.item()):
        return None
    axis = along.value.item() % first.rank
    inner = _factors(first.layout, first.dims[axis], rows)[1]
    outers = [part.dims and divide(part.dims[axis], times(rows, inner)) for part in parts]
    if first.layout.axis != axis or not all(is_known(outer) and outer > 0 for outer in outers):
        return None
    layouts: list[Any] = [_split(axis, outer, inner) for outer in [*outers, sum(outers)]]
    return Choice([*layouts[:-1], REPLICATED], layouts[-1:])


@rule("Split SplitV")
def split(op: Node) -> Axes:
    is_even = op.type == "Split"
    data, along = (op.inputs[1], op.inputs[0]) if is_even else (op.inputs[0], op.inputs[2])
    (axis,) = axes(along, data.rank)
    size = divide(data.dims[axis], len(op.dtypes)) if is_even else None
    inputs: list[Any] = [None] * is_even + [_but(data.rank, axis)]
    return Axes(inputs, [_but(data.rank, axis, "part")] * len(op.dtypes), ["part"], {"part": size})


@rule("Split", MERGING_RULES)
def split_rows(op: Node, rows: Size) -> Choice | None:
    (along, data), count = op.inputs, len(op.dtypes)
    layout = data.layout
    if not layout.is_split or along.value is None or not is_known(along.value.item()):
        return None
    if along.value.item() % data.rank != layout.axis or not layout.outer or layout.outer % count:
        return None
    return Choice([REPLICATED, layout], [layout._replace(outer=layout.outer // count)] * count)


@rule("Tile")
def tile(op: Node) -> Axes:
    """An axis is split in the data if that is not repeated, and in the counts if it is 1 long."""
    pairs = list(zip(op.inputs[0].dims, op.inputs[1].value))
    data = [axis if count == 1 else None for axis, (_, count) in enumerate(pairs)]
    counts = [axis if size == 1 != count else None for axis, (size, count) in enumerate(pairs)]
    whole = [axis for axis in range(len(pairs)) if axis not in data + counts]
    known = {axis: times(*pair) for axis, pair in enumerate(pairs)}
    return Axes([data, Sizes(counts)], [range(len(pairs))], whole, known)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(op: Node) -> Axes:
    kept = [axis if list(ends) == [0, 0] else None for axis, ends in enumerate(op.inputs[1].value)]
    return Axes([kept], [kept])
