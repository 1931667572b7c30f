"""allreduce."""

from __future__ import annotations

from typing import Any, Collection, Sequence

import numpy as np

from graphsync.engine.reduce import Reduce, ReducePlan
from graphsync.engine.request import Request
from graphsync.ops import variables
from graphsync.ops.lowering import gpu, native, provenance, py_func
from graphsync.ops.lowering.operands import Operands, with_gradient
from graphsync.runtime import api
from graphsync.runtime.options import check_choice
from graphsync.util import arrays, tf_compat
from graphsync.util.tf_compat import Tensor, tf

_OWN_BYTES = 1 << 16


def allreduce(value: Any, op: str = "mean", *, name: str | None = None) -> Any:
    """Combines the workers' values element by element. Every worker gets the same bits.

    Args:
        value: A graph tensor or variable, for which an op is built; or a NumPy array, a number
            or an eager tensor, which is reduced at once; or a list of those, sent together.
        op: "mean", "sum", "min" or "max". The first two are differentiable.
        name: Pairs an op with the other workers' op of that name, whatever the order of building.
    """
    check_choice("op", op, ("mean", "sum", "min", "max"))
    operands = Operands(value, "allreduce")
    values = operands.values
    for item in values:
        check_dtype(item.dtype, op)
    if not operands.are_tensors:
        return operands.like_given(py_func.call_now(request_maker(op)(values), "allreduce", name))

    def forward() -> list[Tensor]:
        return reduce_tensors("allreduce", name, values, op)

    def backward(_: Sequence[int], gradients: Sequence[Tensor]) -> list[Tensor]:
        return allreduce(list(gradients), op, name=name and name + "/gradient")

    results = with_gradient(values, forward, backward) if op in ("mean", "sum") else forward()
    provenance.mark(results, provenance.ALLREDUCE)
    return operands.like_given(results)


def _is_worth_owning(tensor: Tensor) -> bool:
    return (
        tf_compat.PY_FUNC_SHARES_INPUTS
        and api.current().reduces_in_place
        and not tf.executing_eagerly()
        and tf_compat.is_at_top_level()
        and tensor.dtype.is_floating
        and variables.size_of(tensor) >= _OWN_BYTES
    )


def _owned(tensor: Tensor) -> Tensor:
    """The same values, in memory that nothing else uses, and so that we may overwrite.

    Snapshot takes over its input's buffer if it holds the only reference, and copies otherwise.
    Grappler must neither turn its result into a constant nor merge it with a twin, so the input
    passes a switch on a random number. (A reshape to a random shape is seen through.)
    """
    with tf_compat.placed_on(api.current().cpu_device), tf.name_scope("graphsync_own"):
        always = (
            tf.raw_ops.RandomUniform(shape=tf.constant([], tf.int32), dtype=tf.float32, seed=1) < 2
        )
        _, passed = tf.raw_ops.Switch(data=tf.stop_gradient(tensor), pred=always)
        return tf.raw_ops.Snapshot(input=passed)


def check_dtype(dtype: Any, op: str) -> None:
    if isinstance(dtype, tf.DType):
        usable = dtype.is_numpy_compatible and not dtype.is_quantized
        dtype = np.dtype(dtype.as_numpy_dtype if usable else object)
    kind = "f" if arrays.is_half(dtype) else dtype.kind
    if kind not in "iufc":
        raise TypeError(
            f"allreduce needs numbers, not {'strings or objects' if kind in 'OSU' else dtype}. "
            "Cast to a numeric type, or use allgather."
        )
    if kind in "iu" and op == "mean":
        raise TypeError(
            f'the mean of {dtype} values would be rounded. Cast to a float type, or use op="sum".'
        )
    if kind == "c" and op in ("min", "max"):
        raise TypeError(f"complex numbers have no order, so they have no {op}")


def request_maker(op: str, ours: Collection[int] = ()) -> py_func.MakeRequest:
    """Makes the requests of one op, and keeps their plan while the shapes stay the same."""
    job = api.current()
    last: ReducePlan | None = None

    def make(values: Sequence[np.ndarray]) -> Request:
        nonlocal last
        plan = last
        if plan is None or plan.shapes != [value.shape for value in values]:
            plan = last = ReducePlan(values, op, job.engine.transport.fuse_bytes, ours)
        return Reduce(plan, values)

    return make


def reduce_tensors(
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor],
    op: str,
    reduction: provenance.Reduction | None = None,
    on_built: py_func.OnBuilt | None = None,
) -> list[Tensor]:
    if api.current().size == 1:
        py_func.check_name(name)
        return [tf.stop_gradient(tensor) for tensor in tensors]
    results = gpu.divide(
        tensors,
        lambda given: _reduce_on_gpu(kind, name, given, op, reduction),
        lambda given: _reduce_on_host(kind, name, given, op, reduction, on_built),
    )
    for result, tensor in zip(results, tensors):
        result.set_shape(tensor.shape)
    return results


def _reduce_on_gpu(
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor],
    op: str,
    reduction: provenance.Reduction | None,
) -> list[Tensor]:
    operation = f"allreduce {op}"
    if op == "mean" and not gpu.has_mean():
        with tf_compat.placed_on(gpu.device_of(tensors)):
            tensors, op = [tensor / api.current().size for tensor in tensors], "sum"
    return gpu.collective(
        *(kind, name, operation, tensors),
        lambda communicator, buffers: communicator.allreduce(buffers, op),
        request_maker(op),
        (lambda request: request) if reduction is None else reduction.annotate,
    )


def _reduce_on_host(
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor],
    op: str,
    reduction: provenance.Reduction | None,
    on_built: py_func.OnBuilt | None,
) -> list[Tensor]:
    is_native = native.takes(tensors, op)
    ours = {i for i, tensor in enumerate(tensors) if is_native or _is_worth_owning(tensor)}
    make = request_maker(op, ours)

    def make_request(values: Sequence[np.ndarray]) -> Request:
        return make(values) if reduction is None else reduction.annotate(make(values))

    if is_native:
        return native.reduce(kind, name, tensors, op, make_request, reduction, on_built)
    inputs = [_owned(tensor) if i in ours else tensor for i, tensor in enumerate(tensors)]
    dtypes = [tensor.dtype.base_dtype for tensor in tensors]
    return py_func.collective(kind, name, inputs, dtypes, make_request, on_built)
