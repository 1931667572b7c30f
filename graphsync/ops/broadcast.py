"""broadcast."""

from __future__ import annotations

import pickle
from typing import Any, Iterable, Sequence

import numpy as np

from graphsync.engine.exchange import Broadcast, Exchange
from graphsync.engine.request import Context, Request
from graphsync.ops import variables
from graphsync.ops.allgather import pickled
from graphsync.ops.allreduce import allreduce
from graphsync.ops.lowering import gpu, py_func
from graphsync.ops.lowering.operands import Operands, with_gradient
from graphsync.runtime import api
from graphsync.runtime.options import check_whole
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, Variable, tf


def _check_root(root: Any) -> int:
    return check_whole("root", root, 0, api.size() - 1)


def broadcast(value: Any, root: int = 0, *, name: str | None = None) -> Any:
    """Gives every worker the value that worker `root` has.

    All must pass the same shape and dtype. `value` and `name` are as for `allreduce`, with any
    dtype.
    """
    root = _check_root(root)
    operands = Operands(value, "broadcast")
    values = operands.values

    def make(given: Sequence[np.ndarray]) -> Request:
        return Broadcast(given, root, api.rank())

    if not operands.are_tensors:
        return operands.like_given(py_func.call_now(make(values), "broadcast", name))

    def on_gpu(given: Sequence[Tensor]) -> list[Tensor]:
        return gpu.collective(
            *("broadcast", name, f"broadcast from root {root}", given),
            lambda communicator, buffers: communicator.broadcast(buffers, root),
            make,
        )

    def on_host(given: Sequence[Tensor]) -> list[Tensor]:
        return py_func.collective(
            "broadcast", name, given, [t.dtype.base_dtype for t in given], make
        )

    def forward() -> list[Tensor]:
        results = gpu.divide(values, on_gpu, on_host)
        for result, given in zip(results, values):
            result.set_shape(given.shape)
        return results

    def backward(_: Sequence[int], gradients: Sequence[Tensor]) -> list[Tensor]:
        totals = allreduce(list(gradients), "sum", name=name and name + "/gradient")
        if api.rank() == root:
            return totals
        with tf.control_dependencies(totals):  # The root needs every worker to run the sum.
            return [tf.zeros_like(total, optimize=False) for total in totals]

    return operands.like_given(with_gradient(values, forward, backward))


def broadcast_object(obj: Any, root: int = 0) -> Any:
    """The picklable `obj` that worker `root` passes. The others' are ignored."""
    root = _check_root(root)
    terms = [("operation", f"broadcast_object from root {root}")]
    request = Exchange(terms, pickled(obj)) if api.rank() == root else Exchange(terms)
    data = py_func.call_now(request, "broadcast_object")[root]
    return obj if api.rank() == root else pickle.loads(data.data)


def broadcast_variables(
    var_list: Iterable[Variable] | None = None, root: int = 0, *, name: str | None = None
) -> Operation | None:
    """An op that gives every worker's variables the values they have on worker `root`.

    By default it covers the global variables that are not on a ps. Only the root's need be
    initialised. In eager mode it runs at once.
    """
    root = _check_root(root)
    if var_list is None:
        if tf.executing_eagerly():
            raise ValueError("eager mode has no global variables: pass var_list")
        var_list = [v for v in tf.global_variables() if not variables.is_on_ps(v)]
    chosen = variables.listed(var_list)
    context = variables.manifest(chosen, [variables.describe(v) for v in chosen])
    with tf_compat.placed_on(api.current().device):
        # Workers with no variables must still meet those that have some, to disagree with them.
        updates = [
            _broadcast_batch(batch, root, name, context)
            for batch in variables.batches(chosen) or [[]]
        ]
        return tf.group(updates, name="broadcast_variables")


def _broadcast_batch(
    batch: Sequence[Variable], root: int, name: str | None, context: Context
) -> Any:
    is_root = api.current().layout.rank == root
    dtypes = [variables.dtype_of(variable) for variable in batch]
    shapes = [tf.TensorShape(variable.shape) for variable in batch]
    reads = is_root or not all(shape.is_fully_defined() for shape in shapes)
    inputs = [tf.convert_to_tensor(tf_compat.components(v)[0]) for v in batch] if reads else []

    def make(values: Sequence[np.ndarray]) -> Request:
        if not reads:
            values = [
                np.broadcast_to(np.zeros((), dtype.as_numpy_dtype), shape.as_list())
                for dtype, shape in zip(dtypes, shapes)
            ]
        request = Broadcast(values, root, api.rank())
        request.context = context
        return request

    if not tf.executing_eagerly() and (is_root or not batch):
        return py_func.collective_op("broadcast_variables", name, inputs, make)
    results = py_func.collective("broadcast_variables", name, inputs, dtypes, make)
    return [variables.assign(variable, result) for variable, result in zip(batch, results)]
