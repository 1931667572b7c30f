"""Follows the arithmetic that a graph does on shapes and axes, in sizes."""

from __future__ import annotations

import operator
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.compat import tf
from graphsync.partition import sizes
from graphsync.partition.rules.op import Fact, Op, Unknown
from graphsync.partition.sizes import Size
from graphsync.partition.step.nodes import IDENTITIES

MOST_ELEMENTS = 24
INTEGERS = (tf.int32, tf.int64)


def evaluate(op: Op) -> Sequence[Fact] | None:
    """The outputs of an op on small tensors. An element that is not known is None."""
    if op.type not in _READ_THE_SHAPE and op.type not in _EVALUATORS:
        return None
    if op.definition.dtypes[0] not in (*INTEGERS, tf.bool):
        return None
    try:
        if op.type in _READ_THE_SHAPE:
            result: Any = tuple(_READ_THE_SHAPE[op.type](op.dims(p)) for p in range(len(op.inputs)))
        else:
            result = _EVALUATORS[op.type](op, *(given.array() for given in op.inputs))
    except (Unknown, IndexError, ValueError):  # NumPy refuses what TensorFlow would, if it ran it.
        return None
    arrays = [
        np.array(each, object) for each in (result if isinstance(result, tuple) else [result])
    ]
    if any(each.size > MOST_ELEMENTS for each in arrays):
        return None
    return [Fact(each.shape, tuple(each.flat)) for each in arrays]


def _ints(value: np.ndarray) -> list[int]:
    if not all(isinstance(each, int) for each in value.flat):
        raise Unknown
    return list(value.flat)


def _constant(op: Op) -> np.ndarray:
    tensor = op.attr("value")
    if np.prod([dim.size for dim in tensor.tensor_shape.dim]) > MOST_ELEMENTS:
        raise Unknown
    return tf.make_ndarray(tensor).astype(object)


def _elementwise(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    vectorized = np.frompyfunc(function, 2, 1)
    return lambda op, a, b: vectorized(a, b)


def _on_ints(function: Callable[[int, int], Any]) -> Callable[..., Any]:
    def apply(a: Size, b: Size) -> Any:
        return function(a, b) if isinstance(a, int) and isinstance(b, int) else None

    return _elementwise(apply)


def _equal(a: Size, b: Size) -> bool | None:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return False if 1 in (a, b) and not sizes.may_be(sizes.times(a, b), 1) else None


def _cast(op: Op, value: np.ndarray) -> np.ndarray:
    if tf.bool in (op.attr("SrcT"), op.attr("DstT")):
        raise Unknown
    if any(isinstance(each, int) and abs(each) >= 2**31 for each in value.flat):
        raise Unknown
    return value


def _strided_slice(op: Op, value: np.ndarray, *bounds: np.ndarray) -> Any:
    def is_set(mask: str, place: int) -> bool:
        return bool(op.attr(f"{mask}_mask") >> place & 1)

    index: list[Any] = []
    for place, (begin, end, stride) in enumerate(zip(*map(_ints, bounds))):
        if is_set("ellipsis", place):
            index.append(...)
        elif is_set("new_axis", place):
            index.append(None)
        elif is_set("shrink_axis", place):
            index.append(begin)
        else:
            first = None if is_set("begin", place) else begin
            index.append(slice(first, None if is_set("end", place) else end, stride))
    return value[tuple(index)]


def _slice(op: Op, value: np.ndarray, begin: np.ndarray, size: np.ndarray) -> Any:
    pairs = zip(_ints(begin), _ints(size))
    return value[
        tuple(slice(first, None if count < 0 else first + count) for first, count in pairs)
    ]


def _fill(op: Op, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    if np.prod(_ints(shape)) > MOST_ELEMENTS:
        raise Unknown
    return np.full(_ints(shape), value.item(), object)


def _range(op: Op, *bounds: np.ndarray) -> list[int]:
    return list(range(*(_ints(bound)[0] for bound in bounds))[: MOST_ELEMENTS + 1])


def _product(op: Op, value: np.ndarray, axes: np.ndarray) -> Any:
    if value.ndim != 1 or len(_ints(axes)) != 1:
        raise Unknown
    return [sizes.product(value)] if op.attr("keep_dims") else sizes.product(value)


def _stitch(op: Op, *given: np.ndarray) -> list[Any]:
    count = len(given) // 2
    found: dict[int, Size] = {}
    for places, data in zip(given[:count], given[count:]):
        if places.shape != data.shape:
            raise Unknown
        found.update(zip(_ints(places), data.flat))
    return [found.get(place) for place in range(min(max(found), MOST_ELEMENTS) + 1)]


def _concat_offset(op: Op, axis: np.ndarray, *shapes: np.ndarray) -> tuple[np.ndarray, ...]:
    (along,), offsets = _ints(axis), []
    start: Size = 0
    for shape in shapes:
        offsets.append(np.zeros(len(shape), object))
        offsets[-1][along], start = start, sizes.plus(start, shape[along])
    return tuple(offsets)


def _list_difference(op: Op, first: np.ndarray, second: np.ndarray) -> tuple[Any, ...]:
    places = [place for place, value in enumerate(_ints(first)) if value not in _ints(second)]
    return first[places], places


def _gather(op: Op, value: np.ndarray, places: np.ndarray, axis: np.ndarray) -> Any:
    if op.attr("batch_dims"):
        raise Unknown
    return value.take(np.array(_ints(places), int).reshape(places.shape), _ints(axis)[0])


_READ_THE_SHAPE: dict[str, Callable[[Any], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "VariableShape": list,
    "Size": sizes.product,
    "Rank": len,
}
_EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda op, value: value),
    "Cast": _cast,
    "Equal": _elementwise(_equal),
    "Greater": _on_ints(operator.gt),
    "Less": _on_ints(operator.lt),
    **dict.fromkeys(["Add", "AddV2"], _elementwise(sizes.plus)),
    "Sub": _elementwise(lambda a, b: sizes.plus(a, sizes.times(b, -1))),
    "Neg": lambda op, value: np.frompyfunc(sizes.times, 2, 1)(value, -1),
    "Mul": _elementwise(sizes.times),
    "FloorDiv": _elementwise(sizes.floor_divide),
    "FloorMod": _on_ints(lambda a, b: a % b if b else None),
    "Maximum": _elementwise(sizes.maximum),
    "Const": _constant,
    "Pack": lambda op, *parts: np.stack(parts, op.attr("axis")),
    "Unpack": lambda op, value: tuple(np.moveaxis(value, op.attr("axis"), 0)),
    "ConcatV2": lambda op, *parts: np.concatenate(parts[:-1], _ints(parts[-1])[0]),
    "ConcatOffset": _concat_offset,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "Reshape": lambda op, value, shape: value.reshape(_ints(shape)),
    "ExpandDims": lambda op, value, axis: np.expand_dims(value, *_ints(axis)),
    "Squeeze": lambda op, value: value.squeeze(tuple(op.attr("squeeze_dims")) or None),
    "Transpose": lambda op, value, order: value.transpose(_ints(order)),
    "Fill": _fill,
    "Range": _range,
    "Prod": _product,
    "DynamicStitch": _stitch,
    "ListDiff": _list_difference,
    "InvertPermutation": lambda op, order: np.argsort(_ints(order)).tolist(),
}
