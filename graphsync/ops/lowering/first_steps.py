"""Notices, in a graph's first steps, that the script has forgotten one of ours."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

from graphsync.engine.request import Share, digest
from graphsync.ops import variables
from graphsync.ops.lowering import provenance
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.ops.lowering.provenance import Reduction
from graphsync.runtime.group import Group
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Variable, tf

_CHECKED_STEPS = (1, 3)  # The second finds what is updated from a worker's own data.
_MOST_SCANS, _LEAST_RUNS = 4, 20


def warn_of_own_gradient(group: Group, variable: Variable, fix: str) -> None:
    message = f"the gradient of {variables.name_of(variable)} is applied, but never averaged"
    group.warn_once("own gradient", f"{message} over the workers, so each trains alone. {fix}")


class Checks:
    """Runs after each of a Session's runs, until it has nothing left to check."""

    def __init__(self, group: Group, state: GraphState) -> None:
        self._group, self._state = group, state
        self._scanned, self._scans, self._broadcasts = -1, 0, 0
        self._seen: set[Reduction] = set()
        self._due: dict[Reduction, Sequence[int]] = {}

    def again(self) -> Checks:
        self._runs_left = _LEAST_RUNS
        self._forget_checksums()
        return self

    def __call__(self, sess: Any, fetches: Sequence[Any]) -> bool:
        if self._scanned != sess.graph.version:
            self._scanned, self._scans = sess.graph.version, self._scans + 1
            self._scan()
        ops = [op for op in self._state.ops if op.collective.kind.startswith("broadcast")]
        broadcasts = sum(op.record.posts for op in ops)
        if broadcasts != self._broadcasts:  # Keras scripts do that after their first step.
            self._broadcasts = broadcasts
            self._forget_checksums()
        for reduction, steps in list(self._due.items()):
            posts = reduction.ops[0].record.posts
            # A run of another thread, such as a queue runner's, may end in the middle of a step.
            if posts >= steps[0] and _is_needed(self._state.step_id, fetches):
                with contextlib.suppress(tf.errors.OpError):  # Some may be uninitialised.
                    self._take_checksums(sess, reduction, posts)
                self._due[reduction] = [step for step in steps if step > posts]
                if not self._due[reduction]:
                    del self._due[reduction]
        self._runs_left -= 1
        return bool(self._due) or self._runs_left > 0

    def _forget_checksums(self) -> None:
        for reduction in self._seen:
            reduction.checksums = None
            for op in reduction.ops:
                op.record.checksum = 0

    def _scan(self) -> None:
        state = self._state
        if self._scans <= _MOST_SCANS:  # Some scripts add ops at every step.
            self._find_updates()
        for reduction in {op.collective.reduction for op in state.ops} - self._seen - {None}:
            if reduction.variables:
                self._seen.add(reduction)
                self._due[reduction] = _CHECKED_STEPS

    def _find_updates(self) -> None:
        """Of the variables that the reducer has not seen: from a collective's result, or not."""
        state, owners, given = self._state, [], []
        for variable in state.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES):
            if variables.name_of(variable) in state.reduced_variables or variables.is_on_ps(
                variable
            ):
                continue
            for op in tf_compat.components(variable)[0].op.outputs[0].consumers():
                if variables.WRITE.match(op.type):
                    values = [tensor for tensor in list(op.inputs)[1:] if tensor.dtype.is_floating]
                    owners += [variable] * len(values)
                    given += values
        sources, reductions = provenance.trace(given)
        shared = {id(v): v for v, s in zip(owners, sources) if s.reduced or s.allreduced}
        for reduction in [r for r in reductions if r.ops and not r.variables][:1]:
            reduction.variables = list(shared.values())
        for variable, source in zip(owners, sources):
            if source.backprop and id(variable) not in shared:
                warn_of_own_gradient(
                    self._group, variable, "Wrap the optimizer in DistributedOptimizer."
                )

    def _take_checksums(self, sess: Any, reduction: Reduction, posts: int) -> None:
        """They travel with the next step's request, and so cost no collective of their own."""
        chosen = [variable for variable in reduction.variables if not variables.is_on_ps(variable)]
        reduction.checksums = posts, variables.checksums(sess, chosen), chosen
        for op in reduction.ops:
            op.record.checksum = digest(reduction.checksums[1])


def _is_needed(tensor: Any, fetches: Sequence[Any]) -> bool:
    return tensor.op in provenance.ancestors(fetches)


def compare_checksums(group: Group, reduction: Reduction, share: Share) -> None:
    """All workers call it together, once their requests have shown a difference."""
    step, mine, chosen = reduction.checksums or (None, [], [])
    steps, tables = zip(*share((step, mine)))
    for op in reduction.ops:
        op.record.checksum = 0
    for variable, *sums in zip(chosen, *tables):
        if len(set(sums)) > 1 and len(set(steps)) == 1:
            group.warn_once("drift", _drift(variable, steps[0]))


def _drift(variable: Variable, step: int) -> str:
    return (
        f"the workers train on different weights: {variables.name_of(variable)} differs after step "
        f"{step}. Call graphsync.initialize(sess) in place of the initializer, or give "
        "graphsync.InitBarrierHook() to the Estimator or MonitoredTrainingSession (with Horovod's "
        "names, BroadcastGlobalVariablesHook). Then update them only with reduced gradients."
    )
