"""Ops that combine the elements along some axes."""

from __future__ import annotations

from typing import Any

from graphsync.partition.rules.op import Op
from graphsync.partition.rules.table import Factors, Label, rule, sized
from graphsync.partition.rules.worker import Ref, Worker

_REDUCTIONS = {
    "Sum": "sum",
    "Mean": "sum",
    "Prod": "product",
    "Max": "max",
    "Any": "max",
    "Min": "min",
    "All": "min",
}


def _weighted_mean(worker: Worker, data: Ref, axes: Ref) -> list[Ref]:
    (mean,) = worker.original(data, axes)
    return [worker.op("Mul", mean, worker.share(mean.dtype))]


@rule("Sum Mean Max Min Any All Prod ArgMax ArgMin EuclideanNorm")
def reduce(op: Op) -> Factors:
    data, dtype = op.labels(0), op.definition.dtypes[0]
    reduced = op.axes(1, len(data))
    if op.attr("keep_dims"):
        result = [sized(1) if axis in reduced else axis for axis in data]
    else:
        result = [axis for axis in data if axis not in reduced]
    if op.type not in _REDUCTIONS or (op.type == "Mean" and dtype.is_integer):
        return Factors([data], [result], whole=reduced)
    local: dict[Label, Any] = dict.fromkeys(reduced, _weighted_mean) if op.type == "Mean" else {}
    linear = 1 if op.type == "Sum" else 0
    return Factors([data], [result], reduction=_REDUCTIONS[op.type], linear=linear, local=local)


@rule("L2Loss")
def total(op: Op) -> Factors:
    return Factors([op.labels(0)], [[]])


@rule("BiasAddGrad")
def bias_gradient(op: Op) -> Factors:
    data = op.labels(0, at_least=2)
    return Factors([data], [[data[1 if op.attr("data_format") == b"NCHW" else -1]]])


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def along_axes(op: Op) -> Factors:
    data = op.labels(0)
    return Factors([data], [data], op.axes(-1, len(data)))


@rule("Reverse")
def reverse(op: Op) -> Factors:
    data = op.labels(0)
    return Factors([data], [data], [axis for axis in data if op.ints(1, len(data))[axis]])


@rule("TopKV2")
def top_k(op: Op) -> Factors:
    rows = op.labels(0, at_least=1)[:-1]
    return Factors([[*rows, None]], [[*rows, sized(op.scalar(1))]] * 2)
