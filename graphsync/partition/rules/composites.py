"""Ops of the planner's own, which step/rewrites.py puts in place of TensorFlow's."""

from __future__ import annotations

from typing import Any, Callable

from graphsync.compat import tf
from graphsync.partition import sizes
from graphsync.partition.rules.op import Op, Unknown
from graphsync.partition.rules.table import Factors, Sizes, rule, sized
from graphsync.partition.rules.worker import Ref, Worker

SUM_TO_SHAPE = "SumToShape"  # The gradient of a broadcast.
DISTINCT = "Distinct"  # Ids with the same first occurrences, and perhaps fewer repeats.
INDEX_OF = "IndexOf"  # The place of each id among distinct ones.


@rule(SUM_TO_SHAPE)
def sum_to_shape(op: Op) -> Factors:
    """The rule for summing a broadcast gradient back to its input's shape.

    The op takes the gradient, the axes to sum over, a shape, and the two shapes that
    determine those axes.

    An axis of unknown length may be 1 when the step runs, and be summed over, or may not.
    """
    dims, shape, own = op.dims(0), op.value(2), op.value(3)
    rank = max(len(own), len(op.value(4)))  # A batched product's gradient has two more axes.
    if shape[: len(own)] != own or len(dims) - rank != len(shape) - len(own):
        raise Unknown
    result: list[Any] = []
    whole = []
    for axis, size in enumerate(shape, len(dims) - len(shape)):
        is_kept = size != 1 and (size == dims[axis] or not sizes.may_be(size, 1))
        result.append(axis if is_kept else sized(size))
        if not is_kept and (size != 1 or axis >= rank):
            whole.append(axis)
    return Factors([op.labels(0), None, Sizes(result)], [result], whole, linear=1)


def _sum_to_shape(worker: Worker, gradient: Ref, axes: Ref, shape: Ref, *_: Ref) -> list[Ref]:
    return [worker.op("Reshape", worker.op("Sum", gradient, axes), shape)]


@rule(DISTINCT)
def distinct(op: Op) -> Factors:
    def local(worker: Worker, ids: Ref) -> list[Ref]:
        return [worker.op("Unique", ids)]

    return Factors(["n"], ["."], reduction="join", local={"n": local}, contiguous=["n"])


@rule(INDEX_OF)
def index_of(op: Op) -> Factors:
    return Factors([None, "n"], ["n"])


def _index_of(worker: Worker, found: Ref, ids: Ref) -> list[Ref]:
    both = worker.op("ConcatV2", found, ids, 0)
    places = worker.outputs("Unique", both, out_idx=tf.int32)[1]
    return [worker.op("Slice", places, worker.op("Shape", found), [-1])]


# How each is built of TensorFlow's ops. The results are cast to the dtypes that it declares.
BUILDERS: dict[str, Callable[..., list[Ref]]] = {
    SUM_TO_SHAPE: _sum_to_shape,
    DISTINCT: lambda worker, ids: [ids],
    INDEX_OF: _index_of,
}
