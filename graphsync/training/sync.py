"""The gradient sync, for which all optimizers and tapes only translate.

compute ─► accumulate ─► weigh ─► over the replicas ─► over the workers ─► mark ─► apply
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis.provenance import REDUCED, Provenance
from graphsync.compat import Operation, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.gradient import forget_unweighable
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.training import (
    drift,
    graph_checks,  # noqa: F401 (it enters its observer)
    replicas,
    statistics,  # noqa: F401 (likewise)
    updates,
    weights,
    workers,
)
from graphsync.training.accumulation import Accumulator, PassCount, note_step
from graphsync.training.gradients import Gradient, provenances, reductions_of, restamped, scaled
from graphsync.training.options import Options, options_of


class _Thread(threading.local):
    is_inside = sums_repeats = False


class GradientSync:
    """Takes a worker's own gradients, and gives those of all workers, each counted once."""

    averages_passes = True  # Or else it sums them.
    trusts_doubtful = False  # Whether it passes on what may be reduced already, or refuses that.
    counts_passes = False  # Whether the step counts those that do not update, too.

    def __init__(self, options: Options) -> None:
        options.check()
        self.options, self.accumulator = options, Accumulator(options.accumulate)
        # For each variable, `is_due` of its last accumulation.
        self._latest: dict[int, Tensor] = {}
        self._thread = _Thread()

    @property
    def group(self) -> Group:
        """The group, which is looked up late, as a script may wrap its optimizer before `init`."""
        return api.group_of(self.options.group)

    @property
    def is_entered(self) -> bool:
        return self._thread.is_inside

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Marks the sync as in use. Of optimizers that share one, only the outermost uses it."""
        was_inside, self._thread.is_inside = self._thread.is_inside, True
        try:
            yield
        finally:
            self._thread.is_inside = was_inside

    @contextlib.contextmanager
    def summing_repeats(self, is_unseen: bool) -> Iterator[None]:
        """Sums the repeated rows of sparse gradients before they are sent, if that `is_unseen`.

        One process has a row for each use of an id, and a norm or a clip goes by those.
        """
        before, self._thread.sums_repeats = self._thread.sums_repeats, is_unseen
        try:
            yield
        finally:
            self._thread.sums_repeats = before

    def is_due_for(self, owner: Variable) -> Tensor | None:
        """Whether the pass that has just been accumulated for that variable is the last."""
        return self._latest.get(id(owner))

    # What has just been computed.

    def reduce(self, gradients: Sequence[Gradient], owners: Sequence[Variable]) -> list[Gradient]:
        """The gradients of all workers.

        Before an accumulation's last pass, they are the given ones.
        """
        given = [gradient for gradient in gradients if gradient is not None]
        if given and all(isinstance(g, (np.ndarray, np.generic, float)) for g in given):
            return workers.reduce_arrays(self.group, gradients, owners, self.options)
        found = provenances(gradients, self.group, owners)
        return self._sync(gradients, owners, {i for i, f in found.items() if f.kind != REDUCED})

    def _sync(
        self, gradients: Sequence[Gradient], owners: Sequence[Variable], pending: set[int]
    ) -> list[Gradient]:
        """Reduces the `pending` gradients. The others are the same on all replicas and workers."""
        options = self.options._replace(sums_repeats=self._thread.sums_repeats)
        if options.accumulate == 1:
            return self._reduce(gradients, owners, pending, options)

        def reduce_totals(totals: Sequence[Gradient], weight: Tensor | None) -> list[Gradient]:
            if weight is not None:
                inverse = tf.div_no_nan(tf.ones_like(weight), weight)
                totals = [weights.times(total, inverse) for total in totals]
            elif self.averages_passes:
                totals = [scaled(total, options.accumulate) for total in totals]
            return self._reduce(totals, owners, pending, options._replace(weight=weight))

        if options.sparse_as_dense:
            gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
        weight = options.weight if pending else None
        added = self.accumulator.add(self.group, gradients, owners, reduce_totals, weight)
        if not compat.is_eager_outside():
            count = PassCount(
                added.passes, options.accumulate, added.is_due, self.counts_passes, []
            )
            runs.watch(self.group).pass_counts.append(count)
        self._latest.update(dict.fromkeys(map(id, owners), added.is_due))
        return added.gradients

    def _reduce(
        self,
        gradients: Sequence[Gradient],
        owners: Sequence[Variable],
        pending: set[int],
        options: Options,
    ) -> list[Gradient]:
        results = [compat.components(gradient)[0] for gradient in gradients]
        if pending:
            own = [g if index in pending else None for index, g in enumerate(gradients)]
            fresh = self.reduce_own(own, owners, options)
            results = [fresh[i] if i in pending else old for i, old in enumerate(results)]
            trained = [owners[index] for index in sorted(pending)]
            if tf.executing_eagerly():
                forget_unweighable()
            state_of().reduced_shapes.update(map(_shape, trained))
            if compat.is_eager_outside():  # In a Session's graph, the updates can be seen.
                reductions = reductions_of(fresh)
                for reduction in reductions:
                    reduction.variables = list(filter(compat.is_variable, trained))
                drift.watch(self.group, reductions, trained)
        others = [None if index in pending else g for index, g in enumerate(results)]
        if not all(found.synced for found in provenances(others).values()):
            others = restamped(others, self.group)
        return [results[i] if i in pending else other for i, other in enumerate(others)]

    def reduce_own(
        self, gradients: Sequence[Gradient], owners: Sequence[Variable], options: Options
    ) -> list[Gradient]:
        """Reduces gradients that are known to be this worker's own. Horovod's sync overrides it."""
        return replicas.reduce(self.group, gradients, owners, options)

    # What is about to be applied.

    def apply(
        self,
        update: Callable[[list[Gradient]], Any],
        gradients: Sequence[Gradient],
        owners: Sequence[Variable],
        reduced: bool | None = None,
        step: Variable | None = None,
        is_innermost: bool = True,
    ) -> Any:
        """Reduces what has not been, and has `update` apply it, and count it in `step`."""
        gradients, is_due = self._settle(gradients, owners, reduced)
        group = self.group if is_innermost else self.group.alone()
        if self.options.shard and group.size() > 1:
            return updates.apply_sharded(group, update, gradients, owners, is_due)

        if self.counts_passes and step is not None:
            note_step(step, is_due)

        def apply() -> Any:
            return updates.apply(group, update, gradients, owners)

        def skip() -> Operation | Tensor:
            return step.assign_add(1) if self.counts_passes and step is not None else tf.no_op()

        return apply() if is_due is None else updates.on_last_pass(is_due, apply, skip)

    def _settle(
        self,
        gradients: Sequence[Gradient],
        owners: Sequence[Variable],
        reduced: bool | None = None,
    ) -> tuple[list[Gradient], Tensor | None]:
        """The gradients to apply; and with accumulation, whether this pass applies them."""
        if reduced not in (None, True, False):
            raise TypeError(f"reduced must be True, False or None, not {reduced!r}")
        found = provenances(gradients, self.group, owners)
        pending = set() if reduced else set(found)
        is_due = self._find_schedule(found, owners)
        if reduced is None:
            pending = {i for i, each in found.items() if each.kind != REDUCED}
            doubtful = self._doubtful(found, owners, is_due is not None)
            if doubtful and not self.trusts_doubtful:
                raise _doubt(owners[min(doubtful)], is_due is not None)
            pending -= doubtful
            if doubtful and is_due is None:
                is_due = self._latest.get(id(owners[min(doubtful)]))
        if is_due is None:
            gradients = self._sync(gradients, owners, pending)
            is_due = self._latest.get(id(owners[min(found)]))
        if tf.executing_eagerly():
            for index in found:
                self._latest.pop(id(owners[index]), None)
            state_of().reduced_shapes.clear()
        trained, reductions = [owners[index] for index in found], reductions_of(gradients)
        for reduction in reductions:
            reduction.awaits_sync = False
        is_watched = pending or any(r.variables for each in found.values() for r in each.reductions)
        if not (tf.executing_eagerly() and is_watched):
            drift.watch(self.group, reductions, trained)
        return list(gradients), is_due

    def _find_schedule(
        self, found: dict[int, Provenance], owners: Sequence[Variable]
    ) -> Tensor | None:
        """Whether this pass is the last, if these gradients have been accumulated already."""
        if self.options.accumulate == 1:
            return None
        if tf.executing_eagerly():
            return self._latest.get(id(owners[min(found)]))
        marked = [r.is_due for each in found.values() for r in each.reductions]
        return next((is_due for is_due in marked if is_due is not None), None)

    def _doubtful(
        self, found: dict[int, Provenance], owners: Sequence[Variable], is_accumulated: bool
    ) -> set[int]:
        """The places of gradients that may be reduced already, and would change if again."""
        unclear = {i: each for i, each in found.items() if each.kind != REDUCED}
        if is_accumulated:
            return set() if tf.executing_eagerly() else set(unclear)
        # A feed, a variable or an eager tensor may hold what a reduction has given.
        stored = {i for i, each in unclear.items() if each.is_opaque and not each.is_from_model}
        if self.options.op == "mean":  # The mean of equal values is that value.
            return {index for index in stored if id(owners[index]) in self._latest}
        shapes = state_of().reduced_shapes
        stored = {index for index in stored if shapes & {None, _shape(owners[index])}}
        if tf.executing_eagerly():
            return stored if len(stored) == len(unclear) else set()
        for index, each in found.items():
            is_sum = each.kind == REDUCED and all(
                r.by_hand in (None, "allreduce sum", "allgather") for r in each.reductions
            )
            is_own = not each.synced and each.kind != REDUCED and each.is_from_model
            if each.reductions and not (is_sum or is_own):
                stored.add(index)
        return stored


def _shape(owner: Variable | None) -> tuple[int | None, ...] | None:
    return None if owner is None else variables.shape_of(owner)


def _doubt(owner: Variable, is_accumulated: bool) -> ValueError:
    if is_accumulated:
        return ValueError(
            "with accumulate=, the gradients must come either from compute_gradients and "
            "constants alone, or not from it at all. Add the other terms to the loss, or use "
            "tf.gradients."
        )
    return ValueError(
        f"cannot tell whether the gradient of {variables.name_of(owner)} has been reduced over the "
        "workers already, and a second time would change it. Pass reduced=True to "
        "apply_gradients if it has, or reduced=False if it is this worker's own."
    )


def reduce_gradients(grads_and_vars: Iterable[Any], op: str = "mean", **options: Any) -> list[Any]:
    """Reduces gradients over every replica of every worker.

    It may be called with no strategy, in a replica function, or in cross-replica context.

    Args:
        grads_and_vars: `(gradient, variable)` pairs, or bare gradients. None stays None, and
            IndexedSlices stay sparse. NumPy arrays and eager tensors are reduced at once.
        op: "mean" or "sum".
        compression: "fp16" or "bf16", to send float32 and float64 gradients in 16 bits.
        sparse_as_dense: Sends IndexedSlices as dense tensors, which is faster if most rows are hit.
        weight: A scalar, such as this worker's count of rows or tokens, by which the mean is
            weighted. With 0 the worker contributes nothing, even if its gradients are NaN.
        name, group: As for `allreduce`.

    Returns:
        A list of the same form. What has been reduced already is passed on as it is.

    Example:
        weight = tf.Variable(1.0)
        (gradient,) = gs.reduce_gradients(tf.gradients(weight * 3, [weight]), "sum")
        with gs.Session() as sess:
            gs.initialize(sess)
            assert sess.run(gradient) == 3 * gs.size()
    """
    sync = GradientSync(options_of("reduce_gradients", op, options, "accumulate", "shard"))
    if hasattr(grads_and_vars, "dtype") or isinstance(grads_and_vars, dict):
        raise TypeError("reduce_gradients takes a list: for a single tensor, use allreduce")
    items = list(grads_and_vars)
    are_pairs = [
        isinstance(item, (tuple, list)) and len(item) == 2 and hasattr(item[1], "dtype")
        for item in items
    ]
    if not any(are_pairs):
        no_owners: list[Any] = [None] * len(items)
        return sync.reduce(items, no_owners)
    if not all(are_pairs):
        raise TypeError("pass either (gradient, variable) pairs or bare gradients, not a mixture")
    gradients, owners = zip(*items)
    return list(zip(sync.reduce(gradients, list(map(compat.unwrapped, owners))), owners))
