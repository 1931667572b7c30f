"""Ops that cut an axis, or join along one.

An axis that holds several batches, one after another, has a batch's length as a factor. So the
real and the generated pictures of a GAN stay split when they are joined, and when they are parted.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

from graphsync.partition import sizes
from graphsync.partition.rules.op import Op, Unknown
from graphsync.partition.rules.table import Factors, Merged, Part, Sizes, replaced, rule, sized
from graphsync.partition.sizes import Size


def _in_batches(label: Any, *lengths: Size) -> list[Merged]:
    """Axes of these lengths, as multiples of one batch: the greatest factor that they share."""
    batch = functools.reduce(sizes.common_factor, lengths)
    if batch in (0, 1) or any(sizes.least(length) is None for length in lengths):
        return list(map(sized, lengths))
    return [Merged(each, [Part(label, batch, sizes.divide(each, batch))]) for each in lengths]


def _minus(a: Size, b: Size) -> Size:
    return sizes.plus(a, sizes.times(b, -1))


@rule("Concat ConcatV2")
def concat(op: Op) -> Factors:
    along = 0 if op.type == "Concat" else len(op.inputs) - 1
    places = [place for place in range(len(op.inputs)) if place != along]
    data = op.labels(places[0])
    if any(op.rank(place) != len(data) for place in places):
        raise Unknown
    axis = op.axis(along, len(data))
    lengths = [op.dims(place)[axis] for place in places]
    *parts, total = _in_batches("batch", *lengths, functools.reduce(sizes.plus, lengths))
    inputs: list[Any] = [replaced(data, axis, part) for part in parts]
    inputs.insert(along, None)
    return Factors(inputs, [replaced(data, axis, total)])


@rule("Split")
def split(op: Op) -> Factors:
    data = op.labels(1)
    axis = op.axis(0, len(data))
    length = op.dims(1)[axis]
    each = sizes.divide(length, op.output_count)
    total, part = (None, None) if each is None else _in_batches("batch", length, each)
    results = [replaced(data, axis, part)] * op.output_count
    return Factors([None, replaced(data, axis, total)], results)


@rule("SplitV")
def split_unevenly(op: Op) -> Factors:
    data = op.labels(0)
    axis = op.axis(2, len(data))
    length, given = op.dims(0)[axis], op.inputs[1].value
    if given is None or any(each != -1 and sizes.may_be(each, -1) for each in given):
        return Factors([replaced(data, axis)], [replaced(data, axis)] * op.output_count)
    rest = functools.reduce(_minus, [each for each in given if each != -1], length)
    total, *parts = _in_batches("batch", length, *(rest if each == -1 else each for each in given))
    results = [replaced(data, axis, part) for part in parts]
    return Factors([replaced(data, axis, total), Sizes(parts)], results)


@rule("Slice")
def slice_(op: Op) -> Factors:
    dims = op.dims(0)
    data: list[Any] = []
    result: list[Any] = []
    for axis, (begin, size) in enumerate(zip(op.value(1, len(dims)), op.value(2, len(dims)))):
        size = _minus(dims[axis], begin) if size == -1 else size
        if sizes.may_be(size, -1):
            data.append(None)
            result.append(None)
        else:
            total, _, part = _in_batches(axis, dims[axis], begin, size)
            data.append(total)
            result.append(part)
    return Factors([data, Sizes(result), Sizes(result)], [result])


def _range(axis: int, length: Size, begin: Size | None, end: Size | None) -> tuple[Any, Any]:
    """The entries for an axis and for `[begin:end]` of it. TensorFlow clips those bounds."""

    def from_the_front(bound: Size) -> Size | None:
        if isinstance(bound, int) and bound < 0:
            bound = sizes.plus(length, bound)
        return bound if (sizes.least(bound) or 0) >= 0 and sizes.least(bound) is not None else None

    first = 0 if begin is None else from_the_front(begin)
    last = length if end is None else from_the_front(end)
    if first is None or last is None:
        return None, None
    if any(from_the_front(gap) != gap for gap in (_minus(last, first), _minus(length, last))):
        return None, None
    if any(isinstance(bound, int) and bound < 0 for bound in (begin, end)):
        return None, sized(_minus(last, first))
    total, _, part = _in_batches(axis, length, first, _minus(last, first))
    return total, part


def _strided(op: Op, dims: Sequence[Size], first: int) -> tuple[list[Any], list[Any], list[Any]]:
    """The axes of the data, of the slice, and of the bounds, which begin at the input `first`."""
    begins = op.value(first)
    ends, strides = op.value(first + 1, len(begins)), op.value(first + 2, len(begins))
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = [
        {n for n in names if op.attr(f"{n}_mask") >> place & 1} for place in range(len(begins))
    ]
    named = sum(not mask & {"ellipsis", "new_axis"} for mask in masks)
    if named > len(dims):
        raise Unknown
    data: list[Any] = []
    result: list[Any] = []
    bounds: list[list[Any]] = [[None] * len(begins), [None] * len(begins)]
    implied = [] if op.attr("ellipsis_mask") else [{"ellipsis"}]  # For the axes that are left.
    for place, mask in enumerate(masks + implied):
        axis = len(data)
        if "ellipsis" in mask:
            data += range(axis, axis + len(dims) - named)
            result += data[axis:]
        elif "new_axis" in mask:
            result.append(sized(1))
        elif "shrink_axis" in mask:
            data.append(None)
        elif strides[place] != 1:
            data.append(None)
            result.append(None)
        else:
            begin = None if "begin" in mask else begins[place]
            end = None if "end" in mask else ends[place]
            total, part = _range(axis, dims[axis], begin, end)
            data.append(total)
            result.append(part)
            for entries, bound in zip(bounds, (begin, end)):
                entries[place] = None if bound in (None, 0) else total
    return data, result, [*map(Sizes, bounds), None]


@rule("StridedSlice")
def strided_slice(op: Op) -> Factors:
    data, result, bounds = _strided(op, op.dims(0), 1)
    return Factors([data, *bounds], [result])


def _with_lengths(axes: Sequence[Any], dims: Sequence[Size]) -> list[Any]:
    return [sized(length) if entry is None else entry for entry, length in zip(axes, dims)]


@rule("StridedSliceGrad")
def strided_slice_gradient(op: Op) -> Factors:
    data, given, bounds = _strided(op, op.value(0), 1)
    result = _with_lengths(data, op.value(0))
    return Factors([Sizes(result), *bounds, given], [result])


@rule("TensorStridedSliceUpdate")
def strided_slice_update(op: Op) -> Factors:
    data, given, bounds = _strided(op, op.dims(0), 1)
    if op.rank(4) != len(given) or 1 in op.dims(4):  # The new values may be broadcast.
        raise Unknown
    return Factors([data, *bounds, given], [_with_lengths(data, op.dims(0))], broadcasts=True)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(op: Op) -> Factors:
    dims = op.dims(0)
    widths = op.value(1, 2 * len(dims))
    data: list[Any] = []
    result: list[Any] = []
    for axis, length in enumerate(dims):
        added = sizes.plus(widths[2 * axis], widths[2 * axis + 1])
        is_kept = widths[2 * axis : 2 * axis + 2] == (0, 0)
        padded = _minus(length, added) if op.type == "MirrorPadGrad" else sizes.plus(length, added)
        data.append(axis if is_kept else None)
        result.append(axis if is_kept else sized(padded))
    return Factors([data], [result])
