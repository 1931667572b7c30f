"""Ops that pick or set elements by their indices."""

from __future__ import annotations

from typing import Any

from graphsync.compat import tf
from graphsync.partition.rules.op import Op, Unknown, axis_in
from graphsync.partition.rules.table import Factors, rule, sized
from graphsync.partition.rules.worker import Ref, Worker


@rule("ReadVariableOp")
def read(op: Op) -> Factors:
    return Factors([None], [list(map(sized, op.dims(0)))])


@rule("Gather GatherV2")
def gather(op: Op) -> Factors:
    table, picked = op.labels(0), [("ids", axis) for axis in op.labels(1)]
    shared = op.attr("batch_dims", 0)
    if shared < 0:
        shared += len(picked)
    axis = op.axis(2, len(table)) if op.type == "GatherV2" else axis_in(0, len(table))
    before, after = [*picked[:shared], *table[shared:axis]], table[axis + 1 :]
    result = [*before, *picked[shared:], *after]

    def from_own_rows(worker: Worker, rows: Ref, ids: Ref, *_: Ref) -> list[Ref]:
        """A worker gives zeros for the rows of others. The first gather refuses a wrong id."""
        ids = worker.op("GatherV2", worker.op("Range", 0, worker.run()[2], 1), ids, 0)
        places, is_own = worker.own_places(ids)
        found = worker.op("GatherV2", rows, worker.op("SelectV2", is_own, places, 0), 0)
        zero = worker.constant(0, rows.dtype)
        return [worker.op("SelectV2", worker.spread(is_own, len(after)), found, zero)]

    # SelectV2 broadcasts only so many axes.
    label = "rows" if axis == 0 and len(result) <= 5 else None
    data = [*before, label, *after]
    return Factors([data, picked], [result], local={"rows": from_own_rows}, contiguous=["rows"])


@rule("ResourceGather")
def gather_from_variable(op: Op) -> Factors:
    if op.attr("batch_dims", 0):
        raise Unknown
    picked = op.labels(1)
    return Factors([None, picked], [[*picked, *map(sized, op.dims(0)[1:])]])


def _index_depth(op: Op, place: int) -> int:
    depth = op.dims(place)[op.rank(place, at_least=1) - 1]
    if not isinstance(depth, int):
        raise Unknown
    return depth


@rule("GatherNd ResourceGatherNd")
def gather_nd(op: Op) -> Factors:
    depth, picked = _index_depth(op, 1), [("ids", axis) for axis in op.labels(1)[:-1]]
    if op.type == "ResourceGatherNd":
        return Factors([None, [*picked, None]], [[*picked, *map(sized, op.dims(0)[depth:])]])
    rest = op.labels(0)[depth:]
    return Factors([[None] * depth + rest, [*picked, None]], [picked + rest])


@rule("ScatterNd")
def scatter_nd(op: Op) -> Factors:
    """The rule for ScatterNd, which adds up the updates that go to one place."""
    picked = op.labels(0, at_least=2)[:-1]
    updates = [*picked, *[None] * (op.rank(1) - len(picked))]
    return Factors([[*picked, None], updates], [list(map(sized, op.value(2)))])


@rule("TensorScatterAdd TensorScatterSub TensorScatterUpdate TensorScatterMax TensorScatterMin")
@rule("ScatterNdNonAliasingAdd")
def tensor_scatter(op: Op) -> Factors:
    data, depth = op.labels(0), _index_depth(op, 1)
    updates = [*[None] * (op.rank(1, at_least=2) - 1), *data[depth:]]
    return Factors([data, None, updates], [data], data[:depth])


@rule("OneHot")
def one_hot(op: Op) -> Factors:
    ids = op.labels(0)
    axis = axis_in(op.attr("axis"), len(ids) + 1)
    return Factors([ids], [[*ids[:axis], sized(op.scalar(1)), *ids[axis:]]])


@rule("ReverseSequence")
def reverse_sequence(op: Op) -> Factors:
    data = op.labels(0)
    batch, time = (axis_in(op.attr(name), len(data)) for name in ("batch_dim", "seq_dim"))
    return Factors([data, [batch]], [data], [time])


@rule("Where")
def where(op: Op) -> Factors:
    rank = op.rank(0, at_least=1)

    def local(worker: Worker, condition: Ref) -> list[Ref]:
        return [worker.op("Add", *worker.original(condition), worker.offset(0, rank))]

    data: list[Any] = ["n", *[None] * (rank - 1)]
    result = [None, sized(rank)]
    return Factors([data], [result], reduction="join", local={"n": local}, contiguous=["n"])


@rule("Range")
def range_(op: Op) -> Factors:
    """Every worker makes all of it. This only tells its length."""
    if op.definition.dtypes[0] not in (tf.int32, tf.int64) or op.ints(0) + op.ints(2) != [0, 1]:
        raise Unknown
    return Factors([], [[sized(op.scalar(1))]])
