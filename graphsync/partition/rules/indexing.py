"""Ops that pick elements, and their gradients."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.partition.layouts import Choice
from graphsync.partition.nodes import Node, Out
from graphsync.partition.rules.table import MERGING_RULES, Axes, Sizes, axes, labels, rule
from graphsync.partition.sizes import Size, divide, is_known


@rule("Slice")
def slice_(op: Node) -> Axes:
    dims, begin, size = op.inputs[0].dims, op.inputs[1].value, op.inputs[2].value
    result = range(len(size))
    kept = [a if begin[a] == 0 and size[a] in (-1, dims[a]) else None for a in result]
    return Axes([kept, None, Sizes(result)], [result], [a for a in result if a not in kept])


@rule("Slice", MERGING_RULES)
def slice_rows(op: Node, rows: Size) -> Choice | None:
    """One of several batches that have been joined."""
    data, begin, size = op.inputs
    layout = data.layout
    if not (layout.is_split and layout.outer) or begin.value is None or size.value is None:
        return None
    batch = divide(data.dims[layout.axis], layout.outer)
    start, count = (each.value[layout.axis] for each in (begin, size))
    start, count = start and divide(start, batch), divide(count, batch)
    if not (is_known(start) and is_known(count) and count > 0):
        return None
    local = layout.local_sizes(data.rank)
    return Choice([layout, local, local], [layout._replace(outer=count)])


def _strided(op: Node, dims: Sequence[Size], bounds: Sequence[Out]) -> tuple[list[Any], list[Any]]:
    """The labels of the data, and of the slice."""
    masks = {name: op.attr(f"{name}_mask") for name in _MASKS}
    begins, ends, strides = (each.value for each in bounds)
    entries = [{name for name in _MASKS if masks[name] >> p & 1} for p in range(len(begins))]
    if not masks["ellipsis"]:
        entries.append({"ellipsis"})
    named = sum(not entry & {"ellipsis", "new_axis"} for entry in entries)
    data: list[Any] = []
    result: list[Any] = []
    for place, entry in enumerate(entries):
        axis = len(data)
        if "ellipsis" in entry:
            data += range(axis, axis + len(dims) - named)
            result += data[axis:]
        elif "new_axis" in entry:
            result.append("one")
        elif "shrink_axis" in entry:
            data.append(None)
        else:
            is_all = strides[place] == 1 and ("begin" in entry or begins[place] == 0)
            is_all &= "end" in entry or ends[place] == dims[axis]  # A worker's part ends sooner.
            data.append(axis if is_all else None)
            result.append(data[-1])
    return data, result


_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


@rule("StridedSlice")
def strided_slice(op: Node) -> Axes:
    data, result = _strided(op, op.inputs[0].dims, op.inputs[1:])
    return Axes([data], [result], ["one"], {"one": 1})


@rule("StridedSliceGrad")
def strided_slice_gradient(op: Node) -> Axes:
    kept, given = _strided(op, op.inputs[0].value, op.inputs[1:4])
    result = range(len(kept))
    whole = ["one", *(axis for axis in result if axis not in kept)]
    return Axes([Sizes(result), None, None, None, given], [result], whole)


@rule("Gather GatherV2 ResourceGather")
def gather(op: Node) -> Axes:
    table, ids = op.inputs[:2]
    picked = [("ids", axis) for axis in labels(ids)]
    shared = op.attr("batch_dims", 0)
    shared += ids.rank if shared < 0 else 0
    (axis,) = axes(op.inputs[2], table.rank) if op.type == "GatherV2" else [shared]
    data = [*picked[:shared], *range(shared, axis), None, *range(axis + 1, table.rank)]
    result = [*data[:axis], *picked[shared:], *data[axis + 1 :]]
    return Axes([data, picked], [result], data if op.type == "ResourceGather" else ())


@rule("GatherNd")
def gather_nd(op: Node) -> Axes:
    table, ids = op.inputs
    picked = [("ids", axis) for axis in labels(ids)[:-1]]
    rest = labels(table)[ids.dims[-1] :]
    return Axes([[None] * ids.dims[-1] + rest, [*picked, None]], [picked + rest])


@rule("OneHot")
def one_hot(op: Node) -> Axes:
    ids = labels(op.inputs[0])
    axis, depth = op.attr("axis") % (len(ids) + 1), op.inputs[1].value
    known = {"depth": None if depth is None else depth.item()}
    return Axes([ids], [[*ids[:axis], "depth", *ids[axis:]]], ["depth"], known)


@rule("ReverseSequence")
def reverse_sequence(op: Node) -> Axes:
    data = labels(op.inputs[0])
    return Axes([data, [data[op.attr("batch_dim")]]], [data], [data[op.attr("seq_dim")]])
