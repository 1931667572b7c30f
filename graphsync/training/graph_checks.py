"""Looks at the updates in a Session's graph, and refuses the runs that would go wrong."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance, races
from graphsync.compat import BaseSession, Graph, Operation, RunCall, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.runtime.group import Group
from graphsync.training import drift
from graphsync.util.base_errors import SetupError

_GRADIENT = re.compile(r"_grad/|(^|/)gradient_tape/")


class Update(NamedTuple):
    """One value that an op writes to a trainable variable."""

    variable: Variable
    op: Operation
    provenance: provenance.Provenance


def trainable_by_op(graph: Graph) -> dict[Operation, Variable]:
    trainable = variables.listed(graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES))
    return {copy.op: v for v in trainable for copy in compat.components(v)}


def trace_updates(graph: Graph, ops: Sequence[Operation]) -> list[Update]:
    """The ops that update a trainable variable, with the provenance of each value taken."""
    owners = trainable_by_op(graph)
    writes = [op for op in ops if ancestry.is_write(op) and ancestry.written_by(op) in owners]
    given = [
        (op, t) for op in filter(ancestry.is_relative, writes) for t in ancestry.values_written(op)
    ]
    found = provenance.of([tensor for _, tensor in given])
    return [
        Update(owners[ancestry.written_by(op)], op, each) for (op, _), each in zip(given, found)
    ]


def unaveraged(updates: Sequence[Update]) -> dict[Operation, Variable]:
    """An optimizer's ops that apply a worker's own gradient to a variable that is to be shared."""
    shared = {id(variable) for variable, _, found in updates if found.reductions}
    own = {
        op: variable
        for variable, op, found in updates
        if found.is_from_model and id(variable) not in shared and drift.is_compared(variable)
    }
    by_hand = _following_gradients([op for op in own if "Apply" not in op.type])
    return {op: variable for op, variable in own.items() if "Apply" in op.type or op in by_hand}


def _following_gradients(writes: Sequence[Operation]) -> set[Operation]:
    """The writes whose values come from `tf.gradients`, which marks its ops only by their names.

    Clipping a weight, or moving a target network, may wait for a gradient, but does not use one.
    """
    ops = sorted(ancestry.ancestors(writes), key=compat.serial_number)
    found: set[Operation] = set()
    for op in ops:
        values = [tensor.op for tensor in op.inputs if not ancestry.is_write(tensor.op)]
        if _GRADIENT.search(op.name) or not found.isdisjoint(values):
            found.add(op)
    return found


class UpdateChecks(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._counters = races.Counters()
        self._unaveraged: dict[Operation, Variable] = {}
        self._suspects: set[Operation] = set()  # The ops that need one of those.

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        writes, graph = list(filter(ancestry.is_write, ops)), self.state.graph
        updates = trace_updates(graph, writes) if writes else []
        for variable, op, found in updates:
            if "Apply" in op.type and any(reduction.awaits_sync for reduction in found.reductions):
                raise SetupError(
                    f"the gradient of {variables.name_of(variable)} has been reduced over the "
                    "replicas, and a plain optimizer would sum it over them again. Under a "
                    "strategy, wrap the optimizer in DistributedOptimizer."
                )
            reductions = found.synced or found.reductions
            if reductions:
                drift.watch(reductions[0].group, reductions[:1], [variable], graph)
        marked = provenance.reductions_by_op(graph) if writes else {}
        holders = [op for op in marked if op.type.endswith("If")]
        reduced = [op for _, op, found in updates if found.reductions]
        self._counters.note_updates([*reduced, *holders], marked)
        self._counters.order(writes)
        fresh = unaveraged(updates) if self.group.job_wide.checks_drift else {}
        self._unaveraged.update(fresh)
        self._suspects = ancestry.descendants([*self._suspects, *fresh], ops)

    def before(self, call: RunCall) -> None:
        if not (self._suspects and self.state.shares_variables):
            return
        suspects = self._suspects.intersection(ancestry.op_of(end) for end in call.ends)
        needed = ancestry.ancestors(suspects)
        if not _may_average_by_itself(needed, call.fed):
            for op in needed & set(self._unaveraged):
                if drift.is_compared(self._unaveraged[op]):
                    name = variables.name_of(self._unaveraged[op])
                    raise SetupError(
                        f"the gradient of {name} is applied, but "
                        "never averaged over the workers, so each would train alone. Wrap the "
                        "optimizer in DistributedOptimizer; or if that is meant, call "
                        "graphsync.allow_drift(variables)."
                    )
        self._suspects -= suspects

    def after(self, call: RunCall, has_failed: bool) -> None:
        for watch in self.state.watches.values():
            if watch.poll():
                return self._check(call, has_failed)

    def _check(self, call: RunCall, has_failed: bool) -> None:
        # A run of another thread, such as a queue runner's, may end in the middle of a step.
        marked = provenance.reductions_by_op(self.state.graph)
        ops = ancestry.ancestors(call.ends).intersection(marked)
        ran = {collective for op in ops for collective in marked[op].ops}
        due = [watch for watch in self.state.watches.values() if watch.poll() and watch.op in ran]
        for watch in sorted(due, key=lambda watch: watch.op.record.place):
            watch.check(call.sess, abstains=has_failed)


def _may_average_by_itself(ops: set[Operation], fed: Sequence[Tensor]) -> bool:
    """A script may feed a gradient's tensor, or pass it through Python of its own."""
    if not ops or any("Placeholder" not in tensor.op.type for tensor in fed):
        return True
    given = [tensor for op in ops if "PyFunc" in op.type for tensor in op.inputs]
    return any(found.is_from_model for found in provenance.of(given))


runs.STANDARD.append(UpdateChecks)
