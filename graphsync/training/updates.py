"""Builds a step's update: on every worker, or once for variables on a ps."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from graphsync.ops import variables
from graphsync.ops.barrier import barrier_op
from graphsync.ops.lowering import native, provenance
from graphsync.runtime.group import Group
from graphsync.training.buckets import Fused
from graphsync.training.gradients import values_of
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Variable, tf


class Update:
    """The reduced `gradients` of one call of `apply_gradients`, which are to be applied next."""

    def __init__(self, group: Group, gradients: Sequence[Any], owners: Sequence[Variable]) -> None:
        self.gradients, self.all_in = gradients, None
        values = [values_of(gradient) for gradient in gradients if gradient is not None]
        found = provenance.trace(values)[1]
        self.reductions = [r for r in found if r.by_hand is None and r.ops]
        if are_on_ps([v for g, v in zip(gradients, owners) if g is not None]):
            with tf_compat.placed_on(group.device):
                # Until the last bucket is in, a worker may still need a variable's old value.
                self.all_in = tf.group(values)
                with tf.control_dependencies([self.all_in]):
                    # Each tensor costs an RPC, so the small ones are joined here and split there.
                    fused = Fused(list(map(_copy, gradients)), [owner.device for owner in owners])
                    self.gradients = fused.split(fused.tensors)


def finish(group: Group, built: Any, updates: Sequence[Update]) -> Operation:
    """The train op, from what the optimizer has `built` to apply the updates.

    On a ps the chief alone runs that, after all have read the variables and before any goes on.
    """
    ends, gates = tf.nest.flatten(built), [u.all_in for u in updates if u.all_in is not None]
    if gates:
        with tf.control_dependencies(ends if group.is_chief else gates):
            ends = [barrier_op(group, "update")]
    with tf_compat.placed_on(group.cpu_device), tf.control_dependencies(ends):
        train_op = _count(
            group, [reduction for update in updates for reduction in update.reductions]
        )
    train_ops = tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)
    train_ops[:] = [train_op if op is built else op for op in train_ops]
    return train_op


def _count(group: Group, reductions: Sequence[provenance.Reduction]) -> Operation:
    if native.is_open(group) and all(r.ops[0].record.handle for r in reductions):
        return tf.group([native.count_update(r.ops[0]) for r in reductions])

    def count() -> None:
        for reduction in reductions:
            reduction.updates.value += 1

    return tf_compat.python_op(count, [], [])


def write_to_ps(ends: Iterable[Any], after_version: int) -> Operation | None:
    """An op that these need, is newer than that version of the graph, and writes to a ps."""
    for op in provenance.ancestors(ends):
        is_new = tf_compat.serial_number(op) > after_version
        if (
            is_new
            and variables.WRITE.match(op.type)
            and tf.DeviceSpec.from_string(op.device).job == "ps"
        ):
            return op
    return None


def writes_at_every_pass(ends: Iterable[Any], after_version: int) -> bool:
    """Whether these need a new op that writes to a trainable variable, outside any cond."""
    trained = {tf_compat.components(variable)[0].op for variable in tf.trainable_variables()}
    return any(
        tf_compat.serial_number(op) > after_version
        and variables.WRITE.match(op.type)
        and op.inputs[0].op in trained
        and not tf_compat.is_in_control_flow(op)
        for op in provenance.ancestors(ends)
    )


def are_on_ps(var_list: Sequence[Variable]) -> bool:
    examples = {variables.is_on_ps(variable): variables.name_of(variable) for variable in var_list}
    if len(examples) > 1:
        raise ValueError(
            f"{examples[True]} is on a ps and {examples[False]} on this worker. The first is "
            "updated once and the second on every worker, so apply them in separate calls."
        )
    return True in examples


def _copy(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(
            tf.identity(gradient.values), gradient.indices, gradient.dense_shape
        )
    return None if gradient is None else tf.identity(gradient)
