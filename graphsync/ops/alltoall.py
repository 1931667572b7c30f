"""alltoall: sends each worker some of this worker's rows."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine.request import Request
from graphsync.ops.lowering import gpu, lower
from graphsync.ops.lowering.collective import Collective, GpuPlan, Native
from graphsync.ops.lowering.gradient import weighted, with_gradient
from graphsync.ops.lowering.operands import Operands
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.transport.base import Transport
from graphsync.util import arrays


def alltoall(
    value: Any, splits: Any = None, *, name: str | None = None, group: Group | None = None
) -> tuple[Any, Any]:
    """Sends the first `splits[0]` rows to the first worker, the next `splits[1]` to the next, ...

    Args:
        value: A tensor or array of numbers or booleans. The workers' first dimensions may differ.
        splits: A whole number for each worker, which add up to the rows. By default, equal ones.
        name, group: As for `allreduce`.

    Returns:
        The rows that this worker has been sent, in rank order, and how many came from each.

    Example:
        rows, counts = gs.alltoall(tf.fill([gs.size()], gs.rank()))
        with gs.Session() as sess:
            assert list(sess.run(rows)) == list(range(gs.size()))
    """
    group = api.group_of(group)
    if isinstance(value, (list, tuple)):
        value = tf.stack(value) if any(map(tf.is_tensor, value)) else np.asarray(value)
    if isinstance(splits, (list, tuple, range)):
        splits = tf.stack(splits) if any(map(tf.is_tensor, splits)) else np.asarray(splits)
    operands = Operands([value] if splits is None else [value, splits], "alltoall")
    value, *given = operands.values
    is_text = value.dtype == tf.string if operands.are_tensors else value.dtype.kind in "OSU"
    if is_text:
        raise TypeError("alltoall needs numbers or booleans: for strings, use allgather")
    if given and not tf.as_dtype(given[0].dtype).is_integer:
        raise TypeError(f"splits must be whole numbers, not {given[0].dtype.name}")
    if not operands.are_tensors:
        splits = given[0] if given else np.full(group.size(), sum(value.shape[:1]) // group.size())
        return tuple(lower.now(Alltoall(group, name), [value, splits.astype(np.int32)]))
    with compat.placed_on(group.device):
        rows = tf.reduce_sum(tf.shape(value)[:1])
        splits = (
            tf.cast(given[0], tf.int32) if given else tf.fill([group.size()], rows // group.size())
        )
    return _build(group, name, value, splits)


def _build(group: Group, name: str | None, value: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
    if gpu.takes(group, value) and gpu.has_send(group):
        # The result must be allocated before the launch, so the splits go first, on no columns.
        with compat.placed_on(group.device):
            shape = tf.concat([tf.shape(value)[:1], [0]], 0)
        with compat.placed_on(group.cpu_device):
            _, received = lower.lower(Alltoall(group, name), [tf.zeros(shape, tf.int32), splits])
        (rows,) = lower.lower(_AlltoallOnGpu(group, name, splits, received), [value])
    else:
        rows, received = lower.lower(Alltoall(group, name), [value, splits])

    def backward(inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        result, _ = _build(group, name and name + "/gradient", given[0], received)
        result.set_shape(value.shape)
        return [result]

    return with_gradient([value], [rows], weighted(backward))[0], received


class Alltoall(Collective):
    """The collective, whose two values are the rows and their splits."""

    kind, operation, rows_may_differ = "alltoall", "alltoall", True
    native = Native("alltoall")

    def request(self, values: Sequence[np.ndarray]) -> Request:
        request, (value, splits), size = super().request(values), values, self.group.size()
        if value.ndim == 0:
            request.problem = "the value is a scalar, and has no rows to send"
        elif splits.shape != (size,) or splits.min() < 0:
            request.problem = f"splits must be {size} numbers of 0 or more: got {splits.tolist()}"
        elif splits.sum() != len(value):
            request.problem = f"the splits {splits.tolist()} do not add up to its {len(value)} rows"
        return request

    def payload(self, prepared: Sequence[np.ndarray], room: int) -> tuple[int, ...]:
        return tuple(prepared[1].ravel().tolist())

    def execute(
        self,
        transport: Transport,
        prepared: Sequence[np.ndarray],
        payloads: Sequence[tuple[int, ...]],
    ) -> list[np.ndarray]:
        value, rows = prepared[0], np.array(payloads, np.int64)
        received = rows[:, transport.rank]
        result = np.empty((received.sum(), *value.shape[1:]), value.dtype)
        transport.alltoall(arrays.as_rows(value), arrays.as_rows(result), rows)
        return [result, received.astype(np.int32)]

    def result_shape(self, index: int, shape: tf.TensorShape) -> tf.TensorShape:
        if index:
            return tf.TensorShape([self.group.size()])
        return shape if shape.ndims is None else tf.TensorShape([None, *shape.as_list()[1:]])


class _AlltoallOnGpu(Alltoall):
    def __init__(self, group: Group, name: str | None, splits: Tensor, received: Tensor) -> None:
        super().__init__(group, name)
        self._splits, self._received = splits, received

    def for_gpu(self, tensors: Sequence[Tensor]) -> GpuPlan:
        with compat.placed_on(self.group.cpu_device):
            table = tf.concat([self._splits, self._received], 0)[:, None]
            return GpuPlan(self, tensors, [tf.reduce_sum(self._received)], table, [self._splits])

    def launch(
        self,
        comm: nccl.Communicator,
        buffers: Sequence[nccl.Buffer],
        sizes: Sequence[Sequence[int]],
    ) -> None:
        comm.alltoall(buffers[0], sizes[0][: comm.size], sizes[0][comm.size :])
