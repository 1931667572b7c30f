"""The collectives on dense tensors."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

import graphsync as gs
from graphsync import compat
from graphsync.compat import Operation, Tensor, tf
from graphsync.horovod import names
from graphsync.horovod.absent import explain_absence as __getattr__  # noqa: F401
from graphsync.horovod.adasum import adasum
from graphsync.horovod.basics import *  # noqa: F403
from graphsync.horovod.basics import _basics  # noqa: F401
from graphsync.horovod.errors import ArgumentError
from graphsync.horovod.functions import broadcast_, checked_root  # noqa: F401
from graphsync.horovod.process_sets import ProcessSet, global_process_set, group_of
from graphsync.ops.barrier import barrier_op
from graphsync.ops.join import wait_for_all
from graphsync.ops.lowering.gradient import with_gradient

Average, Sum, Adasum, Min, Max, Product = range(6)
_OPS = {Average: "mean", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "product"}


def op_name(op: int) -> str:
    if op not in _OPS:
        raise ValueError(f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    return _OPS[op]


def scale(tensor: Tensor, factor: float) -> Tensor:
    """Multiplies as Horovod does: integers round towards zero, and 16-bit floats widen."""
    if factor == 1:
        return tensor
    dtype = tensor.dtype.base_dtype
    if dtype.is_integer:
        wide = tf.float64
    else:
        wide = tf.float32 if dtype.size == 2 else dtype
    return tf.cast(tf.cast(tensor, wide) * factor, dtype)


def _scale_gradient(tensors: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Copies whose gradients are scaled. Horovod's differ from the true ones by such a factor."""
    return with_gradient(tensors, tensors, lambda _, given: [scale(g, factor) for g in given])


def _reduce(
    collective: Callable[..., list[Tensor]],
    tensors: Sequence[Tensor],
    name: str,
    op: int,
    group: gs.Group,
    *factors: float,
) -> list[Tensor]:
    (before, after), how = factors, op_name(op)
    given = [scale(tensor, before) for tensor in tensors]
    if how == "mean" and any(tensor.dtype.is_integer for tensor in given):
        how, after = "sum", after / group.size()
    if how == "adasum":
        return [scale(total, after) for total in adasum(given, name, group)]
    return [scale(total, after) for total in collective(given, how, name=name, group=group)]


def _grouped_allreduce(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    given, group = list(map(tf.convert_to_tensor, tensors)), group_of(process_set)
    name = names.op_name("Allreduce", name, given, ignore_name_scope)
    factors = prescale_factor, postscale_factor
    if op in (Average, Sum):
        return _reduce(gs.allreduce, given, name, op, group, *factors)
    # Whatever the op, Horovod puts the gradients through that same op.
    results = _reduce(gs.allreduce, list(map(tf.stop_gradient, given)), name, op, group, *factors)
    return with_gradient(
        given,
        results,
        lambda _, g: _reduce(gs.allreduce, g, f"{name}/gradient", op, group, *factors),
    )


def _allreduce(
    tensor: Tensor,
    name: str | None = None,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Unlike `hvd.allreduce`, it sums by default."""
    factors = prescale_factor, postscale_factor
    return _grouped_allreduce([tensor], name, op, *factors, ignore_name_scope, process_set)[0]


def _grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Sum,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    given, group = list(map(tf.convert_to_tensor, tensors)), group_of(process_set)
    if op == Adasum or any(tensor.shape.ndims == 0 for tensor in given):
        raise ArgumentError("reducescatter takes neither Adasum nor a scalar: use allreduce")
    name = names.op_name("Reducescatter", name, given, ignore_name_scope)
    given = _scale_gradient(given, group.size())
    return _reduce(gs.reducescatter, given, name, op, group, prescale_factor, postscale_factor)


def _reducescatter(
    tensor: Tensor,
    name: str | None = None,
    op: int = Sum,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    factors = prescale_factor, postscale_factor
    return _grouped_reducescatter([tensor], name, op, ignore_name_scope, process_set, *factors)[0]


def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    given, group = list(map(tf.convert_to_tensor, tensors)), group_of(process_set)
    name = names.op_name("Allgather", name, given, ignore_name_scope)
    return gs.allgather(_scale_gradient(given, 1 / group.size()), name=name, group=group)


def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    given, group = [tf.convert_to_tensor(tensor)], group_of(process_set)
    name = names.op_name("Broadcast", name, given, ignore_name_scope)
    given = _scale_gradient(given, 1 / group.size())
    return gs.broadcast(given, checked_root(root_rank, group), name=name, group=group)[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | None = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """The rows; and if `splits` were given, the splits received as well."""
    tensor, group = tf.convert_to_tensor(tensor), group_of(process_set)
    name = names.op_name("Alltoall", name, [tensor], ignore_name_scope)
    if splits is None:
        return gs.alltoall(tensor, name=name, group=group)[0]
    splits = tf.convert_to_tensor(splits)
    if not splits.dtype.is_integer:
        raise ArgumentError(f"splits must be whole numbers, not {splits.dtype.name}")
    # Horovod leaves out the rows that the splits do not cover.
    covered = tensor if tensor.shape.ndims == 0 else tensor[: tf.maximum(0, tf.reduce_sum(splits))]
    return gs.alltoall(covered, splits, name=name, group=group)


def join() -> Tensor:
    """In a graph, an op. As in Horovod, a worker that has joined counts in means, with zeros."""

    def run() -> np.int32:
        return np.int32(wait_for_all(group_of(global_process_set), counts_in_means=True))

    if tf.executing_eagerly():
        return tf.constant(run())
    with compat.placed_on(group_of(global_process_set).cpu_device):
        return tf.reshape(compat.python_op(run, [], [tf.int32]).outputs[0], [])


def barrier(process_set: ProcessSet = global_process_set) -> Operation:
    """At once, except in a `tf.function`. In a graph it also returns an op, which does nothing."""
    if tf.get_default_graph().building_function and not tf.executing_eagerly():
        return barrier_op(group_of(process_set), "barrier")
    gs.barrier(group=group_of(process_set))
    return tf.no_op()
