"""Adds gradients up over several passes, and reduces them on the last."""

from __future__ import annotations

from typing import Callable, Hashable, List, NamedTuple, Optional, Sequence

from graphsync import compat
from graphsync.analysis.provenance import Reduction
from graphsync.compat import IndexedSlices, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime.group import Group
from graphsync.training import weights
from graphsync.training.gradients import Gradient, reductions_of, stamp

# From the totals, and the sum of their weights if they have any, to what is to be applied.
Reduce = Callable[[Sequence[Gradient], Optional[Tensor]], List[Gradient]]


class PassCount(NamedTuple):
    """What a save needs to know of one accumulation in a Session's graph."""

    variable: Variable
    passes: int  # Of each update.
    is_due: Tensor
    may_be_saved: bool  # Between two updates, as Horovod allows.
    steps: list[Variable]  # Those that count every pass.


def note_step(step: Variable, is_due: Tensor | None) -> None:
    """Tells saves that this variable counts every pass of the accumulation that has `is_due`."""
    for count in state_of().pass_counts:
        if count.is_due is is_due:
            count.steps.append(step)


class Accumulated(NamedTuple):
    # On the last pass the reduced totals, and on the others the pass's own.
    gradients: list[Gradient]
    is_due: Tensor  # Whether this pass is the last.
    passes: Variable  # It counts them.


class Accumulator:
    """Keeps the totals, in local variables on this worker, so that no checkpoint holds them."""

    def __init__(self, passes: int) -> None:
        self._passes = passes
        self._stores: dict[Hashable, tuple[Variable, Variable, list[_Total]]] = {}

    def variables(self) -> list[Variable]:
        return [
            variable
            for count, weight_total, totals in self._stores.values()
            for variable in (count, weight_total, *(part for each in totals for part in each.parts))
        ]

    def add(
        self,
        group: Group,
        gradients: Sequence[Gradient],
        owners: Sequence[Variable],
        reduce: Reduce,
        weight: Tensor | None = None,
    ) -> Accumulated:
        if tf.distribute.has_strategy():
            raise ValueError(
                "accumulate= and backward_passes_per_step cannot run under a tf.distribute "
                "strategy, which allows no merge_call inside a cond. Use one replica a worker."
            )
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        given = [_converted(gradients[index]) for index in present]
        # A graph may hold several schedules. Eager code, and a function's traces, come back to one.
        key = (
            tuple(id(owners[index]) for index in present) if compat.is_eager_outside() else object()
        )
        if key not in self._stores:
            with tf.init_scope(), compat.placed_on(group.device), tf.name_scope("aggregation"):
                stores = [_Total(g, owners[index]) for g, index in zip(given, present)]
                self._stores[key] = _zeros([], tf.int64), _zeros([], tf.float64), stores
        count, weight_total, stores = self._stores[key]
        added: Sequence[Gradient] = given
        sums = []
        if weight is not None:
            weight = weights.as_weight(weight)
            weights.note_in_backward_pass(group, given, weight)
            added = [weights.times(gradient, weight) for gradient in given]
            # A negative weight must not hide in the sum.
            sums = [
                weight_total.assign_add(tf.where(weight < 0, weight * float("nan"), weight)) + 0
            ]
        totals = [store.add(gradient) for store, gradient in zip(stores, added)]
        reduction = Reduction(group)
        with tf.control_dependencies(_flat([*totals, *sums])):
            reduction.is_due = tf.equal(count.assign_add(1) % self._passes, 0)

        def reduce_and_clear() -> list[Tensor]:
            everything = dict(zip(present, totals))
            results = reduce(
                [everything.get(i) for i in range(len(gradients))], sums[0] if sums else None
            )
            for inner in reductions_of(results):
                reduction.ops += inner.ops
                reduction.variables += inner.variables
            flat = _flat([results[index] for index in present])
            with tf.control_dependencies(flat):
                cleared = [
                    weight_total.assign(0),
                    *(op for store in stores for op in store.clear()),
                ]
            with tf.control_dependencies(cleared):
                return list(map(tf.identity, flat))

        chosen = iter(
            tf.cond(reduction.is_due, reduce_and_clear, lambda: _flat(given), strict=True)
        )
        results = {}
        for index, like in zip(present, given):
            result = next(chosen)
            if isinstance(like, IndexedSlices):
                result = IndexedSlices(result, next(chosen), like.dense_shape)
            results[index] = stamp(result, reduction)
        return Accumulated(list(map(results.get, range(len(gradients)))), reduction.is_due, count)


class _Total:
    """The total of one gradient. A sparse one stays sparse: its rows are collected."""

    def __init__(self, like: Tensor | IndexedSlices, owner: Variable) -> None:
        shape = tf.TensorShape(owner.shape).as_list()
        if isinstance(like, IndexedSlices):
            rows = [([None, *shape[1:]], like.dtype), ([None], like.indices.dtype)]
            self.parts = [_zeros(*part) for part in rows]
        else:
            self.parts = [_zeros(shape, variables.dtype_of(owner))]

    def add(self, gradient: Gradient) -> Tensor | IndexedSlices:
        if not isinstance(gradient, IndexedSlices):
            return self.parts[0].assign_add(gradient) + 0
        longer = [tf.concat([part, new], 0) for part, new in zip(self.parts, _flat([gradient]))]
        with tf.control_dependencies([part.assign(new) for part, new in zip(self.parts, longer)]):
            values, indices = map(tf.identity, longer)
            return IndexedSlices(values, indices, gradient.dense_shape)

    def clear(self) -> list[Tensor]:
        return [part.assign(_empty(part.shape.as_list(), part.dtype)) for part in self.parts]


def _converted(gradient: Gradient) -> Tensor | IndexedSlices:
    return gradient if isinstance(gradient, IndexedSlices) else tf.convert_to_tensor(gradient)


def _flat(gradients: Sequence[Gradient]) -> list[Tensor]:
    tensors = []
    for gradient in gradients:
        if isinstance(gradient, IndexedSlices):
            tensors += [gradient.values, gradient.indices]
        elif gradient is not None:
            tensors.append(gradient)
    return tensors


def _empty(shape: Sequence[int | None], dtype: tf.DType) -> Tensor:
    return tf.zeros([length or 0 for length in shape], dtype.base_dtype)


def _zeros(shape: Sequence[int | None], dtype: tf.DType) -> Variable:
    options = {"collections": [tf.GraphKeys.LOCAL_VARIABLES], "shape": tf.TensorShape(shape)}
    return compat.ResourceVariable(_empty(shape, dtype), trainable=False, **options)
