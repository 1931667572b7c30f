"""Ops that combine the elements along some axes."""

from __future__ import annotations

from graphsync.partition import sizes
from graphsync.partition.nodes import Node
from graphsync.partition.rewrites import SUM_TO_SHAPE
from graphsync.partition.rules.table import Axes, Sizes, axes, labels, rule

_OPS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Any": "max", "Min": "min", "All": "min"}


@rule("Sum Mean Max Min Any All Prod ArgMax ArgMin")
def reduce(op: Node) -> Axes:
    data, reduced = labels(op.inputs[0]), axes(op.inputs[1], op.inputs[0].rank)
    result = ["one" if axis in reduced else axis for axis in data]
    if not op.attr("keep_dims"):
        result = [label for label in result if label != "one"]
    has_parts = op.type in _OPS and not (op.type == "Mean" and op.dtypes[0].is_integer)
    whole = ["one"] + ([] if has_parts else reduced)
    return Axes([data], [result], whole, {"one": 1}, _OPS.get(op.type, "sum"))


@rule(SUM_TO_SHAPE)
def sum_to_shape(op: Node) -> Axes | None:
    """An axis of unknown size may be 1 when the step runs, and be summed over, or may not."""
    gradient, summed, shape = op.inputs
    # The gradient of a batched product leaves out the two axes of its matrices.
    if list(summed.node.inputs[summed.port].value) not in (
        list(shape.value),
        list(shape.value[:-2]),
    ):
        return None
    result, whole, known = [], [], {}
    for axis, size in enumerate(shape.value, gradient.rank - len(shape.value)):
        is_kept = size != 1 and (sizes.exceeds_one(size) or size == gradient.dims[axis])
        result.append(axis if is_kept else ("own", axis))
        if not is_kept:
            known["own", axis] = size
            whole += [("own", axis)] + [axis] * (size != 1)
    return Axes([labels(gradient), None, Sizes(result)], [result], whole, known)


@rule("L2Loss")
def total(op: Node) -> Axes:
    return Axes([labels(op.inputs[0])], [[]])


@rule("BiasAddGrad")
def bias_gradient(op: Node) -> Axes:
    data = labels(op.inputs[0])
    return Axes([data], [[data[1 if op.attr("data_format") == b"NCHW" else -1]]])


@rule("Cumsum Cumprod ReverseV2")
def along_axes(op: Node) -> Axes:
    data = labels(op.inputs[0])
    return Axes([data], [data], axes(op.inputs[1], len(data)))


@rule("UnsortedSegmentSum")
def segment_sum(op: Node) -> Axes:
    data, ids = labels(op.inputs[0]), labels(op.inputs[1])
    count = None if op.inputs[2].value is None else op.inputs[2].value.item()
    return Axes([data, ids], [["segments", *data[len(ids) :]]], ["segments"], {"segments": count})


@rule("TopKV2")
def top_k(op: Node) -> Axes:
    rows = [*labels(op.inputs[0])[:-1], None]
    return Axes([rows], [rows, rows])
