"""The three collectives on dense tensors."""

from __future__ import annotations

from typing import Any, Sequence

import graphsync as gs
from graphsync.horovod import names
from graphsync.horovod.absent import explain_absence as __getattr__  # noqa: F401
from graphsync.horovod.absent import refuse_process_set
from graphsync.horovod.basics import *  # noqa: F403
from graphsync.ops.lowering.gradient import with_gradient
from graphsync.util.tf_compat import Tensor, tf

Average, Sum, Min, Max = 0, 1, 3, 4
_OPS = {Average: "mean", Sum: "sum", Min: "min", Max: "max"}


def op_name(op: Any) -> str:
    if op not in _OPS:
        raise ValueError(f"op must be hvd.Average, hvd.Sum, hvd.Min or hvd.Max, not {op!r}")
    return _OPS[op]


def scale(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    if tensor.dtype.is_integer:  # Horovod rounds towards zero.
        return tf.cast(tf.cast(tensor, tf.float64) * factor, tensor.dtype)
    return tensor * factor


def reduce_dense(
    tensors: Sequence[Tensor], name: str, op: int, before: float, after: float
) -> list[Tensor]:
    given, how = [scale(tf.convert_to_tensor(tensor), before) for tensor in tensors], op_name(op)
    if how == "mean" and any(tensor.dtype.is_integer for tensor in given):
        how, after = "sum", after / gs.size()
    return [scale(total, after) for total in gs.allreduce(given, how, name=name)]


def _allreduce(
    tensor: Tensor,
    name: str | None = None,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    ignore_name_scope: bool = False,
    process_set: Any = None,
) -> Tensor:
    """Unlike `hvd.allreduce`, it sums by default."""
    refuse_process_set(process_set)
    given = [tf.convert_to_tensor(tensor)]
    name = names.op_name("Allreduce", name, given, ignore_name_scope)
    return reduce_dense(given, name, op, prescale_factor, postscale_factor)[0]


def _averaging_gradient(tensor: Tensor) -> Tensor:
    """Horovod averages the workers' gradients of these two, where graphsync sums them."""
    return with_gradient([tensor], [tensor], lambda _, given: [given[0] / gs.size()])[0]


def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = None,
) -> Tensor:
    refuse_process_set(process_set)
    tensor = tf.convert_to_tensor(tensor)
    name = names.op_name("Allgather", name, [tensor], ignore_name_scope)
    return gs.allgather(_averaging_gradient(tensor), name=name)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = None,
) -> Tensor:
    refuse_process_set(process_set)
    tensor = tf.convert_to_tensor(tensor)
    name = names.op_name("Broadcast", name, [tensor], ignore_name_scope)
    return gs.broadcast(_averaging_gradient(tensor), root_rank, name=name)
