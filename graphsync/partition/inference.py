"""Works out each tensor's sizes, and the values of those that hold shapes."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from graphsync.compat import tf
from graphsync.partition import sizes, values
from graphsync.partition.nodes import Node
from graphsync.partition.rules import Axes, Sizes
from graphsync.partition.sizes import Size, has_rows, is_known


def _worth(size: Size) -> int:
    """Of two sizes of one label, the second may be a 1 that is broadcast."""
    if size is None or (is_known(size) and size < 0):
        return 0
    return 4 if has_rows(size) else 2 if not is_known(size) else 1 if size == 1 else 3


def label_sizes(node: Node, axes: Axes) -> dict[Any, Size]:
    found: dict[Any, Size] = {}
    pairs = list((axes.sizes or {}).items())
    for labels, given in zip(axes.inputs, node.inputs):
        if isinstance(labels, Sizes):
            pairs += zip(labels.labels, given.value)
        elif labels is not None and given.dims is not None:
            pairs += zip(labels, given.dims)
    given_by_rule = {label for label, size in (axes.sizes or {}).items() if size is not None}
    for label, size in pairs:
        is_settled = label in given_by_rule and label in found
        if label is not None and not is_settled and _worth(size) > _worth(found.get(label)):
            found[label] = size
    return found


def infer(node: Node, axes: Axes | None) -> None:
    dims: list[Any] = [None] * len(node.dtypes)
    if axes is not None:
        known = label_sizes(node, axes)
        dims = [None if each is None else list(map(known.get, each)) for each in axes.outputs]
    has_values = node.dtypes and node.dtypes[0] in (*values.INTEGERS, tf.bool)
    settle(node, dims, values.evaluate(node) if has_values else ())


def settle(node: Node, dims: Sequence[Any], found: Sequence[Any] = ()) -> None:
    """Joins these with what TensorFlow knows, and gives what is still unknown a symbol."""
    node.dims, node.values = [], []
    for port, (ours, static) in enumerate(zip(dims, node.shapes)):
        value = found[port] if port < len(found) else None
        if value is not None:
            ours = list(value.shape)
        if static is not None and ours is not None and len(ours) == len(static):
            ours = [a if b is None or has_rows(a) else b for a, b in zip(ours, static)]
        elif static is not None:
            ours = static
        if ours is not None and None in ours:
            name = f"{node.name}:{port}"
            ours = [sizes.symbol(f"{name}[{a}]") if s is None else s for a, s in enumerate(ours)]
        if node.dtypes[port].base_dtype in values.INTEGERS and ours is not None:
            value = _named(f"{node.name}:{port}", value, ours)
        node.dims.append(ours)
        node.values.append(value)


def _named(name: str, value: Any, dims: Sequence[Size]) -> Any:
    if value is None:
        if len(dims) > 2 or not all(map(is_known, dims)) or np.prod(dims) > values.MOST_ELEMENTS:
            return None
        value = np.full(dims, None, object)
    flat = list(value.flat)
    if None in flat:
        flat = [sizes.symbol(f"{name}#{i}") if v is None else v for i, v in enumerate(flat)]
        return values.array(flat).reshape(value.shape)
    return value
