"""Builds a step's update: on every worker, or once for variables on a ps."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import IndexedSlices, Operation, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.barrier import barrier_op
from graphsync.ops.lowering import native
from graphsync.runtime.group import Group
from graphsync.training import sharding
from graphsync.training.buckets import Fused
from graphsync.training.gradients import Gradient, reductions_of, values_of

_UPDATE = "update"


def apply(
    group: Group,
    update: Callable[[list[Gradient]], Any],
    gradients: Sequence[Gradient],
    owners: Sequence[Variable],
) -> Any:
    """Builds the update, and returns the train op.

    On a ps the chief alone runs it, after all have read the variables and before any goes on.
    """
    trained = [owner for gradient, owner in zip(gradients, owners) if gradient is not None]
    is_on_ps = _are_on_ps(trained)
    if group.size() == 1 or compat.is_eager_outside():
        return update(list(gradients))
    reductions = _counted(gradients)
    if is_on_ps:
        with compat.placed_on(group.device):
            # Until the last bucket is in, a worker may still need a variable's old value.
            all_in = tf.group([values_of(g) for g in gradients if g is not None])
            with tf.control_dependencies([all_in]):
                # Each tensor costs an RPC, so the small ones are joined here and split there.
                fused = Fused(list(map(_copy, gradients)), [owner.device for owner in owners])
                gradients = fused.split(fused.tensors)
        _refuse_early_write(all_in, trained)
    built = update(list(gradients))  # On a ps too all workers build it, as they need its slots.
    ends = tf.nest.flatten(built)
    if is_on_ps:
        meeting = provenance.Reduction(group)
        meeting.update = ends
        with tf.control_dependencies(ends if group.is_chief else [all_in]):
            ends = [barrier_op(group, _UPDATE, meeting)]
    return _in_place_of(built, _count(group, ends, reductions))


def apply_sharded(
    group: Group,
    update: Callable[[list[Gradient]], Any],
    gradients: Sequence[Gradient],
    owners: Sequence[Variable],
    is_due: Tensor | None,
) -> Operation:
    sharding.check(group, owners)
    version = tf.get_default_graph().version
    built = update(list(gradients))
    dense = [owner for gradient, owner in zip(gradients, owners) if isinstance(gradient, tf.Tensor)]
    sharded = sharding.ShardedUpdate(group, tf.nest.flatten(built), version, dense)
    counted = _counted(gradients)

    def build() -> Operation:
        end = sharded.build()
        counted.extend(sharded.reductions)
        return _count(group, [end], counted)

    train_op = build() if is_due is None else on_last_pass(is_due, build, tf.no_op)
    sharded.watch(train_op, counted)
    return _in_place_of(built, train_op)


def _in_place_of(built: object, train_op: Operation) -> Operation:
    """Replaces what the optimizer has `built` by the train op, in the TRAIN_OP collection."""
    train_ops = tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)
    train_ops[:] = dict.fromkeys(train_op if op is built else op for op in train_ops)
    return train_op


def _counted(gradients: Sequence[Gradient]) -> list[provenance.Reduction]:
    return [r for r in reductions_of(gradients) if r.by_hand is None and r.ops]


def on_last_pass(is_due: Tensor, update: Callable[[], Any], skip: Callable[[], Any]) -> Operation:
    """A train op that runs the `update` when it `is_due`, and otherwise `skip`."""

    def then_true(branch: Callable[[], Any]) -> Tensor:
        done = branch()  # In eager code and its functions, effects keep their order by themselves.
        with tf.control_dependencies(None if compat.is_eager_outside() else tf.nest.flatten(done)):
            return tf.constant(True)

    earlier = tf.get_collection(tf.GraphKeys.TRAIN_OP)
    train_op = tf.group(tf.cond(is_due, lambda: then_true(update), lambda: then_true(skip)))
    if not compat.is_eager_outside():
        tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)[:] = [*earlier, train_op]
    return train_op


def _count(
    group: Group, ends: Sequence[Operation | Tensor], reductions: Sequence[provenance.Reduction]
) -> Operation:
    """An op that follows the `ends`, and counts one more update for each reduction."""
    records = [reduction.ops[0].record for reduction in reductions]

    def count() -> None:
        for record in records:
            record.updates[0] += 1

    with compat.placed_on(group.cpu_device), tf.control_dependencies(ends):
        if native.is_open(group) and all(record.handle for record in records):
            return tf.group([native.count_update(reduction.ops[0]) for reduction in reductions])
        return compat.python_op(count, [], [])


def _refuse_early_write(all_in: Operation, trained: Sequence[Variable]) -> None:
    """Refuses a write that precedes the update: the chief would make it while the others read."""
    marked = provenance.reductions_by_op(all_in.graph)
    barriers = {op for op, r in marked.items() if r.ops and r.ops[0].collective.kind == _UPDATE}
    ops = {variable.op for variable in trained}
    for op in ancestry.ancestors([all_in], barriers):
        if ancestry.is_write(op) and ancestry.written_by(op) in ops:
            raise TypeError(
                f"{op.name} writes to a ps before apply_gradients, while other workers read that "
                "variable. Make the write follow apply_gradients."
            )


def writes_at_every_pass(ends: Sequence[Operation | Tensor], after_version: int) -> bool:
    """Whether these need a new op that writes to a trainable variable, outside any cond."""
    trained = {compat.components(variable)[0].op for variable in tf.trainable_variables()}
    return any(
        compat.serial_number(op) > after_version
        and ancestry.is_write(op)
        and op.inputs[0].op in trained
        and not compat.is_in_control_flow(op)
        for op in ancestry.ancestors(ends)
    )


def _are_on_ps(var_list: Sequence[Variable]) -> bool:
    examples = {variables.is_on_ps(variable): variables.name_of(variable) for variable in var_list}
    if len(examples) > 1:
        raise ValueError(
            f"{examples[True]} is on a ps and {examples[False]} on this worker. The first is "
            "updated once and the second on every worker, so apply them in separate calls."
        )
    return True in examples


def _copy(gradient: Gradient) -> Gradient:
    if isinstance(gradient, IndexedSlices):
        return IndexedSlices(tf.identity(gradient.values), gradient.indices, gradient.dense_shape)
    return None if gradient is None else tf.identity(gradient)
