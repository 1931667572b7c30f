"""allgather."""

from __future__ import annotations

import pickle
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.engine.exchange import Exchange, Gather
from graphsync.engine.request import Request
from graphsync.ops.allreduce import allreduce
from graphsync.ops.lowering import gpu, py_func
from graphsync.ops.lowering.operands import Operands, with_gradient
from graphsync.runtime import api
from graphsync.transport.nccl import Communicator
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Tensor, tf


def allgather(value: Any, *, name: str | None = None) -> Any:
    """Joins the workers' values along the first dimension, in rank order.

    First dimensions may differ, and a scalar counts as one row. `value` and `name` are as for
    `allreduce`, with any dtype.
    """
    operands = Operands(value, "allgather")
    values = operands.values
    if not operands.are_tensors:
        return operands.like_given(py_func.call_now(_request(values), "allgather", name))
    results = gather_tensors("allgather", name, values)

    def backward(which: Sequence[int], gradients: Sequence[Tensor]) -> list[Tensor]:
        totals = allreduce(list(gradients), "sum", name=name and name + "/gradient")
        rows = _count_rows("allgather", name and name + "/gradient", values)
        ends = tf.cumsum(rows)[api.rank()]
        starts = ends - rows[api.rank()]
        return [
            tf.reshape(total[starts[index] : ends[index]], tf.shape(values[index]))
            for index, total in zip(which, totals)
        ]

    return operands.like_given(with_gradient(values, lambda: results, backward))


def gather_tensors(
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor],
    annotate: Callable[[Request], Request] = lambda request: request,
) -> list[Tensor]:
    def on_gpu(given: Sequence[Tensor]) -> list[Tensor]:
        rows = _count_rows(kind, name, given)  # The results must be allocated before the launch.
        return gpu.collective(
            kind, name, "allgather", given, Communicator.allgather, _request, annotate, rows
        )

    def on_host(given: Sequence[Tensor]) -> list[Tensor]:
        dtypes = [tensor.dtype.base_dtype for tensor in given]
        return py_func.collective(kind, name, given, dtypes, lambda v: annotate(_request(v)))

    results = gpu.divide(tensors, on_gpu, on_host)
    for result, tensor in zip(results, tensors):
        if tensor.shape.ndims is not None:
            result.set_shape([None, *tensor.shape.as_list()[1:]])
    return results


def _count_rows(kind: str, name: str | None, tensors: Sequence[Tensor]) -> Tensor:
    """A table of how many rows each worker has in each tensor."""
    with tf_compat.placed_on(api.current().device):
        shapes = [tf.shape(tensor) for tensor in tensors]

    def make(given: Sequence[np.ndarray]) -> Request:
        return _request([np.array([[shape[0] if shape.size else 1 for shape in given]], np.int64)])

    (rows,) = py_func.collective(kind, name, shapes, [tf.int64], make)
    rows.set_shape([api.size(), len(tensors)])
    return rows


def _request(values: Sequence[np.ndarray]) -> Gather:
    return Gather(values, api.current().engine.transport.fuse_bytes)


def allgather_object(obj: Any) -> list[Any]:
    """Every worker's picklable `obj`, in rank order."""
    request = Exchange([("operation", "allgather_object")], pickled(obj))
    return [pickle.loads(data.data) for data in py_func.call_now(request, "allgather_object")]


def pickled(obj: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(obj, 4), np.uint8)
