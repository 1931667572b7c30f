"""Follows the arithmetic that a graph does on shapes and axes, in sizes."""

from __future__ import annotations

import operator
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.compat import tf
from graphsync.partition import sizes
from graphsync.partition.nodes import IDENTITIES, Node, constant_of
from graphsync.partition.sizes import is_known

MOST_ELEMENTS = 24
INTEGERS = (tf.int32, tf.int64)
READ_THE_SHAPE = ("Shape", "ShapeN", "Size", "Rank")


def array(values: Any) -> np.ndarray:
    return np.array(values, object)


def ints(value: Any) -> list[int]:
    """Raises a TypeError unless all are known."""
    flat: list[Any] = list(value.flat) if value is not None else [None]
    if not all(map(is_known, flat)):
        raise TypeError("not known before the step")
    return flat


def evaluate(node: Node) -> Sequence[Any]:
    """For each output an array, in which None is a number that is unknown; or else nothing."""
    try:
        if node.type in READ_THE_SHAPE:
            return [_of_shape(node.type, given.dims) for given in node.inputs]
        given = [each.value for each in node.inputs]
        if node.type not in _EVALUATORS or any(value is None for value in given):
            return ()
        result = _EVALUATORS[node.type](node, *given)
    except (TypeError, ValueError, IndexError):  # It is unknown, or TensorFlow will refuse it.
        return ()
    results = [array(each) for each in (result if isinstance(result, tuple) else [result])]
    return results if all(each.size <= MOST_ELEMENTS for each in results) else ()


def _of_shape(kind: str, dims: Any) -> Any:
    if dims is None:
        return None
    return array(len(dims) if kind == "Rank" else sizes.product(dims) if kind == "Size" else dims)


def _constant(node: Node) -> Any:
    if node.shapes[0] is None or np.prod(node.shapes[0]) > MOST_ELEMENTS:
        raise ValueError("too large to be a shape")
    return constant_of(node).astype(object)


def _elementwise(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    vectorized = np.frompyfunc(function, 2, 1)
    return lambda node, a, b: vectorized(a, b)


def _on_ints(function: Callable[[int, int], int], otherwise: Callable[..., Any]) -> Any:
    return _elementwise(lambda a, b: (function if is_known(a) and is_known(b) else otherwise)(a, b))


def _cast(node: Node, value: Any) -> Any:
    if tf.bool in (node.dtypes[0], node.inputs[0].dtype):
        raise ValueError("no size")
    return value


def _at_least(a: Any, b: Any) -> Any:
    """Gradients guard a division by `max(size, 1)`. If the size is 0, there is nothing to move."""
    return a if b == 1 or a == b else b if a == 1 else None


def _strided_slice(node: Node, value: Any, *bounds: Any) -> Any:
    index: list[Any] = []
    for place, (begin, end, stride) in enumerate(zip(*map(ints, bounds))):
        masks = ["begin", "end", "ellipsis", "new_axis", "shrink_axis"]
        from_start, to_end, *kinds = (node.attr(f"{name}_mask") >> place & 1 for name in masks)
        span = slice(None if from_start else begin, None if to_end else end, stride)
        index.append(next((i for i, is_it in zip([..., None, begin], kinds) if is_it), span))
    return value[tuple(index)]


def _slice(node: Node, value: Any, begin: Any, size: Any) -> Any:
    return value[tuple(slice(b, None if n < 0 else b + n) for b, n in zip(ints(begin), ints(size)))]


def _fill(node: Node, shape: Any, value: Any) -> Any:
    if np.prod(ints(shape)) > MOST_ELEMENTS:
        raise ValueError("too large to be a shape")
    return np.full(ints(shape), value.item(), object)


def _product(node: Node, value: Any, axes: Any) -> Any:
    if value.ndim != 1 or len(ints(axes)) != 1:
        raise ValueError("no product of a shape")
    return [sizes.product(value)] if node.attr("keep_dims") else sizes.product(value)


def _stitch(node: Node, *given: Any) -> Any:
    count, found = len(given) // 2, {}  # type: int, dict[int, Any]
    for places, data in zip(given[:count], given[count:]):
        if places.shape != data.shape:
            raise ValueError("no stitching of shapes")
        found.update(zip(ints(places), data.flat))
    return [found.get(place) for place in range(min(max(found), MOST_ELEMENTS) + 1)]


def _concat_offset(node: Node, axis: Any, *shapes: Any) -> Any:
    offsets, start = [], 0
    for shape in shapes:
        offsets.append(np.zeros(len(shape), object))
        offsets[-1][ints(axis)[0]], start = start, sizes.plus(start, shape[ints(axis)[0]])
    return tuple(offsets)


def _list_difference(node: Node, first: Any, second: Any) -> Any:
    places = [place for place, value in enumerate(ints(first)) if value not in ints(second)]
    return first[places], places


def _gather(node: Node, value: Any, places: Any, axis: Any) -> Any:
    if node.attr("batch_dims"):
        raise ValueError("no part of a shape")
    return value.take(np.array(ints(places), int).reshape(places.shape), *ints(axis))


_EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda node, value: value),
    "Cast": _cast,
    "Equal": _on_ints(operator.eq, lambda a, b: None),
    "Greater": _on_ints(operator.gt, lambda a, b: None),
    "Less": _on_ints(operator.lt, lambda a, b: None),
    **dict.fromkeys(["Add", "AddV2"], _elementwise(sizes.plus)),
    "Sub": _elementwise(lambda a, b: sizes.plus(a, sizes.times(b, -1))),
    "Mul": _elementwise(sizes.times),
    "FloorDiv": _on_ints(lambda a, b: a // b if b else 0, sizes.divide),
    "FloorMod": _on_ints(lambda a, b: a % b if b else 0, lambda a, b: None),
    "Maximum": _on_ints(max, _at_least),
    "Const": _constant,
    "Pack": lambda node, *parts: np.stack(parts, node.attr("axis")),
    "Unpack": lambda node, value: tuple(np.moveaxis(value, node.attr("axis"), 0)),
    "ConcatV2": lambda node, *parts: np.concatenate(parts[:-1], ints(parts[-1])[0]),
    "ConcatOffset": _concat_offset,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "Reshape": lambda node, value, shape: value.reshape(ints(shape)),
    "ExpandDims": lambda node, value, axis: np.expand_dims(value, *ints(axis)),
    "Squeeze": lambda node, value: value.squeeze(tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda node, value, order: value.transpose(ints(order)),
    "Fill": _fill,
    "Range": lambda node, *bounds: list(range(*(ints(b)[0] for b in bounds))[: MOST_ELEMENTS + 1]),
    "Prod": _product,
    "DynamicStitch": _stitch,
    "ListDiff": _list_difference,
    "InvertPermutation": lambda node, order: np.argsort(ints(order)).tolist(),
}
