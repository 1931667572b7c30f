"""reducescatter: reduces the workers' values, and gives each worker a share of the rows."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine.request import Request
from graphsync.ops import allreduce
from graphsync.ops.allgather import Allgather
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.collective import Collective, GpuPlan, Native
from graphsync.ops.lowering.operands import Operands
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.transport.base import Transport
from graphsync.util.checks import check_choice

_NO_ROWS = "reducescatter shares out the first dimension, and a scalar has none: use allreduce"


def reducescatter(
    value: Any, op: str = "mean", *, name: str | None = None, group: Group | None = None
) -> Any:
    """Reduces as `allreduce` does, and gives each worker its share of the rows.

    Where the rows do not divide evenly, the earlier workers get one more.

    Example:
        share = gs.reducescatter(tf.ones([2 * gs.size() + 1]), "sum")
        with gs.Session() as sess:
            assert list(sess.run(share)) == [gs.size()] * (3 if gs.rank() == 0 else 2)
    """
    check_choice("op", op, allreduce.OPS)
    operands = Operands(value, "reducescatter")
    for item in operands.values:
        allreduce.check_dtype(item.dtype, op, "reducescatter")
        if tf.TensorShape(item.shape).ndims == 0:
            raise ValueError(_NO_ROWS)
    return lower.call(Reducescatter(api.group_of(group), op, name), operands)


def bounds(rows: int, rank: int, size: int) -> tuple[int, int]:
    """Where a worker's share begins and ends. As in Horovod, the first ranks get the extra rows."""
    each, rest = divmod(rows, size)
    return rank * each + min(rank, rest), (rank + 1) * each + min(rank + 1, rest)


class Reducescatter(Collective):
    kind, results_differ = "reducescatter", True
    native: Any

    def __init__(
        self, group: Group, op: str, name: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(group, name, kind)
        self.op, self.operation = op, f"reducescatter {op}"
        self.native = Native("reducescatter", *allreduce.arithmetic(group, op))

    def _shares(self, rows: Any) -> Any:
        """Every worker's number of rows, from a number or a tensor."""
        size = self.group.size()
        return (rows + np.arange(size - 1, -1, -1, dtype=np.int32)) // size

    # Through the host.

    def request(self, values: Sequence[np.ndarray]) -> Request:
        request = super().request(values)
        request.problem = _NO_ROWS if any(value.ndim == 0 for value in values) else None
        return request

    def payload(self, prepared: Sequence[np.ndarray], room: int) -> None:
        """The data never rides on the round."""

    def execute(
        self, transport: Transport, prepared: Sequence[np.ndarray], payloads: Sequence[None]
    ) -> list[np.ndarray]:
        results, (_, op, divisor) = [], self.native
        for value in prepared:
            shares = self._shares(len(value))
            results.append(np.empty((shares[transport.rank], *value.shape[1:]), value.dtype))
            if value.size:
                transport.reducescatter(value, shares, op, divisor, results[-1].reshape(-1))
        return results

    def result_shape(self, index: int, shape: tf.TensorShape) -> tf.TensorShape:
        if shape.ndims is None:
            return shape
        rows, *rest = shape.as_list()
        return tf.TensorShape([rows and self._shares(rows)[self.group.place or 0], *rest])

    # On GPUs.

    def has_nccl(self, tensor: Tensor) -> bool:
        return allreduce.nccl_reduces(self.op, tensor.dtype)

    def for_gpu(self, tensors: Sequence[Tensor]) -> GpuPlan:
        with compat.placed_on(self.group.device):
            shapes = [tf.shape(tensor) for tensor in tensors]
        with compat.placed_on(self.group.cpu_device):
            table = tf.stack([self._shares(shape[0]) for shape in shapes], 1)
            rows = table[self.group.rank()]
        return GpuPlan(*allreduce.divided_for_nccl(self, tensors), rows, table)

    def launch(
        self,
        comm: nccl.Communicator,
        buffers: Sequence[nccl.Buffer],
        sizes: Sequence[Sequence[int]],
    ) -> None:
        comm.reducescatter(buffers, self.op, sizes)

    # The gradient.

    @property
    def is_differentiable(self) -> bool:
        return self.op not in ("min", "max")

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        gathered = lower.differentiable(Allgather(self.group, self.gradient_name), given)
        for result, value in zip(gathered, inputs):
            result.set_shape(value.shape)
        if self.op == "product":
            others = allreduce.products_of_the_others(self.group, inputs, self.gradient_name)
            return [result * product for result, product in zip(gathered, others)]
        return (
            [result / self.group.size() for result in gathered] if self.op == "mean" else gathered
        )
