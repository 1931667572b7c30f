"""allgather: joins the workers' values along their first dimension."""

from __future__ import annotations

import copy
import functools
import io
import operator
import pickle
from typing import Any, Hashable, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine import exchange
from graphsync.engine.reports import ArrayLayout
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.collective import Collective, GpuPlan, Native, StandIn
from graphsync.ops.lowering.operands import Operands
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.transport.base import NOTHING, Transport
from graphsync.util import arrays


def allgather(value: Any, *, name: str | None = None, group: Group | None = None) -> Any:
    """Joins the workers' values along the first dimension, in rank order.

    First dimensions may differ, and a scalar counts as one row. The arguments are as for
    `allreduce`, with any dtype.

    Example:
        ranks = gs.allgather(tf.constant([gs.rank()]))
        with gs.Session() as sess:
            assert list(sess.run(ranks)) == list(range(gs.size()))
    """
    return lower.call(Allgather(api.group_of(group), name), Operands(value, "allgather"))


def allgather_object(obj: object, *, group: Group | None = None) -> list[Any]:
    """Every worker's `obj`, in rank order.

    Example:
        reports = gs.allgather_object({"rank": gs.rank()})
        assert reports[0] == {"rank": 0}
    """
    return gather_objects(api.group_of(group), obj)


class Allgather(exchange.Exchange, Collective):
    kind, operation, rows_may_differ = "allgather", "allgather", True
    feeds_a_mean = False  # Whether its floats will be divided by the size of the group.
    _factor = 1.0  # Makes up for that division, while some workers have joined.
    native = Native("allgather")

    # Through the host. Small arrays travel together, and the others go straight to their places.

    def prepare(self, values: Sequence[np.ndarray]) -> Any:
        return super().prepare([np.atleast_1d(value) for value in values])

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return exchange.pack(values, self.group.engine.transport.fuse_bytes)

    def incoming(
        self, transport: Transport, values: Sequence[np.ndarray], received: list[np.ndarray]
    ) -> list[np.ndarray]:
        given = [exchange.unpack(packed, values) for packed in received]
        results = [_join(transport, mine, parts) for mine, parts in zip(values, zip(*given))]
        if self._factor == 1:
            return results
        return [r if r.dtype.kind in "iu" else (r * self._factor).astype(r.dtype) for r in results]

    def result_shape(self, index: int, shape: tf.TensorShape) -> tf.TensorShape:
        return shape if shape.ndims is None else tf.TensorShape([None, *shape.as_list()[1:]])

    # While some workers have joined.

    def stand_in(self, layout: ArrayLayout, joined: Sequence[int]) -> StandIn | None:
        return self.stand_in_from(layout, None)

    def among(self, count: int) -> Allgather:
        fewer = copy.copy(self)
        fewer._factor = self.group.size() / count if self.feeds_a_mean else 1
        return fewer

    # On GPUs, where the results must be allocated before the launch.

    def for_gpu(self, tensors: Sequence[Tensor]) -> GpuPlan:
        table = self._count_rows(tensors, self.name)
        with compat.placed_on(self.group.cpu_device):
            return GpuPlan(self, tensors, tf.reduce_sum(table, 0), table)

    def launch(
        self,
        comm: nccl.Communicator,
        buffers: Sequence[nccl.Buffer],
        sizes: Sequence[Sequence[int]],
    ) -> None:
        comm.allgather(buffers, sizes)

    # The gradient.

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        totals = lower.differentiable(Allreduce(self.group, "sum", self.gradient_name), given)
        rows, rank = self._count_rows(inputs, self.gradient_name), self.group.place or 0
        with compat.placed_on(self.group.cpu_device):
            starts, ends = tf.cumsum(rows, exclusive=True)[rank], tf.cumsum(rows)[rank]
        return [
            tf.reshape(total[starts[index] : ends[index]], tf.shape(inputs[index]))
            for index, total in enumerate(totals)
        ]

    def _count_rows(self, tensors: Sequence[Tensor], name: str | None) -> Tensor:
        """A table of how many rows each worker has in each tensor."""
        with compat.placed_on(self.group.device):
            shapes = [tf.shape(tensor) for tensor in tensors]
        with compat.placed_on(self.group.cpu_device):
            mine = tf.cast(tf.stack([tf.reduce_prod(shape[:1]) for shape in shapes]), tf.float64)
            # A sum, as a worker that has joined would give an allgather no row at all.
            mine *= tf.one_hot(self.group.place or 0, self.group.size(), dtype=tf.float64)[:, None]
            (table,) = lower.lower(Allreduce(self.group, "sum", name, self.kind), [mine])
            return tf.cast(table, tf.int32)


class AllgatherObject(exchange.Exchange, Collective):
    kind = "allgather_object"

    def __init__(self, group: Group, obj: object, kind: str | None = None) -> None:
        super().__init__(group, None, kind)
        self.operation, self._data = self.kind, exchange.pickled(obj)

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return self._data


def gather_objects(group: Group, obj: object, kind: str | None = None, **options: Any) -> list[Any]:
    received = lower.now(AllgatherObject(group, obj, kind), **options)
    return [pickle.loads(data.data) for data in received]


def gather_from_active(group: Group, obj: object, kind: str, key: Hashable) -> list[Any]:
    """The objects of the workers that have not joined, apart from those that are None."""
    data = NOTHING if obj is None else exchange.pickled(obj)
    (gathered,) = lower.now(Allgather(group, None, kind), [data], key=key)
    stream, objects = io.BytesIO(gathered.tobytes()), []
    while stream.tell() < gathered.size:
        objects.append(pickle.load(stream))
    return objects


def _join(transport: Transport, mine: np.ndarray, parts: Sequence[np.ndarray | int]) -> np.ndarray:
    """Joins the workers' parts of one array, and fetches those that have come as a length."""
    if not any(isinstance(part, int) for part in parts):
        return np.concatenate(parts)
    lengths = [part if isinstance(part, int) else len(part) for part in parts]
    row_bytes = functools.reduce(operator.mul, mine.shape[1:], mine.itemsize)
    joined = arrays.aligned_bytes(sum(lengths) * row_bytes)
    buffers, start = [], 0
    for rank, (part, length) in enumerate(zip(parts, lengths)):
        place = joined[start : start + length * row_bytes]
        start += place.size
        is_missing = isinstance(part, int)
        if rank == transport.rank or not is_missing:
            place[:] = arrays.as_bytes(mine if isinstance(part, int) else part)
        buffers.append(place if is_missing else NOTHING)
    transport.share(buffers)
    return joined.view(mine.dtype).reshape(sum(lengths), *mine.shape[1:])
