"""Ops that combine the rows which have the same id."""

from __future__ import annotations

from typing import Any

from graphsync.compat import tf
from graphsync.partition.rules.op import Op
from graphsync.partition.rules.table import Factors, rule, sized
from graphsync.partition.rules.worker import Ref, Worker

_REDUCTIONS = {"Max": "max", "Min": "min", "Prod": "product"}


@rule("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def unsorted_segments(op: Op) -> Factors:
    data, ids = op.labels(0), op.labels(1)
    result = [sized(op.scalar(2)), *data[len(ids) :]]
    reduction = _REDUCTIONS.get(op.type[len("UnsortedSegment") :], "sum")
    return Factors([data, ids], [result], reduction=reduction)


def _combine(worker: Worker, how: str, rank: int, rows: Ref, ids: Ref, counts: Ref) -> Ref:
    """This worker's part of each segment. `counts` has the number of rows that all have in each."""
    unsorted = "UnsortedSegment" + (how if how in _REDUCTIONS else "Sum")
    result = worker.op(unsorted, rows, worker.own_part(ids), worker.op("Size", counts))
    counts = worker.spread(counts, rank - 1)
    if how in ("Max", "Min"):  # The sorted ops give 0 for a segment with no rows.
        has_rows = worker.op("Greater", counts, worker.constant(0, counts.dtype))
        return worker.op("SelectV2", has_rows, result, worker.constant(0, result.dtype))
    if how in ("Mean", "SqrtN"):
        counts = worker.op("Maximum", counts, worker.constant(1, counts.dtype))
        divisor = worker.op("Sqrt", counts) if how == "SqrtN" else counts
        return worker.op("RealDiv", result, worker.cast(divisor, result.dtype))
    return result


def _ones_like(worker: Worker, ids: Ref) -> Ref:
    return worker.op("Fill", worker.op("Shape", ids), worker.constant(1, tf.float64))


@rule("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd")
def sorted_segments(op: Op) -> Factors:
    """Every worker has all the ids. It counts them with the sorted op, which also checks them."""
    data, how = op.labels(0, at_least=1), op.type[len("Segment") :]

    def local(worker: Worker, rows: Ref, ids: Ref) -> list[Ref]:
        counts = worker.op("SegmentSum", _ones_like(worker, ids), ids)
        return [_combine(worker, how, len(data), rows, ids, counts)]

    is_exact = op.dims(1) == op.dims(0)[:1] and op.definition.dtypes[0].is_floating
    return Factors(
        [data],
        [[None, *data[1:]]],
        whole=[] if is_exact else [0],
        reduction=_REDUCTIONS.get(how, "sum"),
        local={0: local},
        contiguous=[0],
    )


@rule("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN")
@rule("SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments")
@rule("SparseSegmentSqrtNWithNumSegments")
def sparse_segments(op: Op) -> Factors:
    """The rule for ops that gather rows of a table and combine them.

    The label `e` counts the rows that are gathered.
    """
    table: list[Any] = [None, *op.labels(0, at_least=1)[1:]]
    how = op.type[len("SparseSegment") :].replace("WithNumSegments", "")

    def local(worker: Worker, data: Ref, picked: Ref, ids: Ref, *number: Ref) -> list[Ref]:
        ones, zeros = worker.constant([1], tf.float64), worker.op("ZerosLike", ids)
        counts = worker.op(op.type.replace(how, "Sum", 1), ones, zeros, ids, *number)
        rows = worker.op("GatherV2", data, picked, 0)
        return [_combine(worker, how, len(table), rows, ids, counts)]

    length = op.scalar(3) if len(op.inputs) > 3 else None
    is_exact = op.dims(1) == op.dims(2) and op.definition.dtypes[0].is_floating
    result = [sized(length), *table[1:]]
    return Factors(
        [table, "e"], [result], "" if is_exact else "e", local={"e": local}, contiguous=["e"]
    )


@rule("DynamicPartition")
def partition(op: Op) -> Factors:
    data, ids = op.labels(0), op.labels(1)
    results = [[None, *data[len(ids) :]]] * op.output_count
    return Factors([data, ids], results, ids[1:], reduction="join", contiguous=ids[:1])


@rule("DynamicStitch ParallelDynamicStitch")
def stitch(op: Op) -> Factors:
    count = len(op.inputs) // 2
    rest = [("rest", axis) for axis in range(op.rank(count) - op.rank(0))]
    data = [[None] * op.rank(place) + rest for place in range(count)]
    return Factors([None] * count + data, [[None, *rest]])


@rule("SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv")
def sparse_entries(op: Op) -> Factors:
    return Factors(["e.", "e"], ["e"])
