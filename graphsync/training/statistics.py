"""Averages the moving statistics of batch norm over the workers, after each step.

Each worker moves them by its own rows, and only the chief's are saved.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import extension, lower, runs
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.runtime.group import Group
from graphsync.training import drift

_KIND = "the moving statistics"


class MovingStatistics(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._sources: dict[Operation, set[Operation]] = {}  # A variable's batch statistics.
        self._steps = runs.Cache(self._look_at)

    def prepare(self, sess: Any, ops: Sequence[Operation]) -> None:
        writes = [op for op in ops if op.type.startswith("Assign")]
        saved = self.state.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES) if writes else []
        plain = [v for v in saved if len(compat.components(v)) == 1 and drift.is_compared(v)]
        plain = [v for v in plain if v.shape.ndims and v.shape.is_fully_defined()]
        untrained = {v.op for v in plain if not v.trainable}
        writes = [op for op in writes if ancestry.written_by(op) in untrained]
        found = {op: _statistics_in(op, ancestry.written_by(op)) for op in writes}
        moves = [op for op in writes if found[op]]
        for op, origin in zip(moves, provenance.of([op.inputs[1] for op in moves])):
            if not origin.reductions:  # Or they are those of all workers already.
                self._sources.setdefault(ancestry.written_by(op), set()).update(found[op])

    def _look_at(self, ends: Sequence[Any]) -> list[_Average]:
        ops, marked = ancestry.ancestors(ends), provenance.reductions_by_op(self.state.graph)
        reductions = {marked[op] for op in ops & set(marked)}
        averages, left = [], sorted(self._sources, key=compat.serial_number)
        for reduction in sorted(filter(_averages, reductions), key=lambda r: r.ops[0].record.place):
            forward = ancestry.ancestors(reduction.given)
            own = [variable for variable in left if not forward.isdisjoint(self._sources[variable])]
            left = [variable for variable in left if variable not in own]
            if own:
                averages.append(_Average(reduction.ops[0], own))
        return averages

    def reroute(self, run: compat.Run) -> compat.Run:
        return functools.partial(self._run, run) if self._sources else run

    def _run(self, run: compat.Run, sess: Any, handle: Any, *given: Any) -> Any:
        averages = self._steps.get([*given[0], *given[1]])
        posts = [average.collective.record.posts for average in averages]
        results = run(sess, handle, *given)
        for average, before in zip(averages, posts):
            if average.collective.record.posts != before:
                average.run(sess)
        return results


def _averages(reduction: provenance.Reduction) -> bool:
    return reduction.options is not None and reduction.options.averages_statistics


def _statistics_in(write: Operation, variable: Operation) -> set[Operation]:
    """The ops that give a batch's statistics, if the write takes nothing else from the batch."""
    found, seen, stack = set(), set(), [write.inputs[1]]
    while stack:
        tensor = stack.pop()
        op = tensor.op
        is_scalar = tensor.shape.ndims == 0 and tensor.dtype != tf.resource
        if op in seen or is_scalar or op.type == "Const":
            continue
        seen.add(op)
        if _is_statistic(tensor, variable):
            found.add(op)
        elif op.inputs and (op.type == "ReadVariableOp" or not op.op_def.is_stateful):
            stack += op.inputs
        elif op is not variable:
            return set()
    # A fused kernel, or a v2 cond around one, may do the moving itself.
    moves = variable in seen or any(op.type != "Mean" for op in found)
    return found if moves else set()


def _is_statistic(tensor: Tensor, variable: Operation) -> bool:
    op = tensor.op
    if op.type.startswith("FusedBatchNorm"):
        return tensor.value_index > 0
    if op.type.endswith("If"):
        return "moving_" in variable.name
    axes = tf.get_static_value(op.inputs[1]) if op.type == "Mean" else None
    return axes is not None and 0 in np.ravel(axes)


class _Average:
    """The variables go out and come back as one array."""

    def __init__(self, collective: Any, held: Sequence[Operation]) -> None:
        self.collective, self._held = collective, held

    def run(self, sess: Any) -> None:
        loaded = vars(sess).setdefault("_graphsync_averages", {})
        if self not in loaded:
            loaded[self] = self._load(weakref.proxy(sess))
        read, write = loaded[self]
        (own,) = read()
        counts = np.isfinite(own)  # A worker that has had no rows has NaNs.
        sent = [np.where(counts, own, 0), counts.astype(np.float64)]
        adding = Allreduce(self.collective.group, "sum", None, _KIND)
        total, count = lower.now(adding, sent, key=(_KIND, self.collective.record.place))
        write(np.divide(total, count, out=np.array(own), where=count > 0))

    def _load(self, sess: Any) -> tuple[Any, Any]:
        nodes, device = Extension(), self.collective.group.cpu_device
        held = [op.node_def for op in self._held]
        lengths = [extension.shape_of(variable).num_elements() for variable in held]
        fed = nodes.add("Placeholder", [], device, dtype=tf.float64)
        cuts = [fed, nodes.constant(lengths, device, tf.int64), nodes.constant(0, device)]
        parts = nodes.add("SplitV", cuts, device, T=tf.float64, num_split=len(held))
        values, writes = [], []
        for place, variable in enumerate(held):
            dtype, shape = extension.dtype_of(variable), extension.shape_of(variable).as_list()
            flat = nodes.reshape(nodes.read(variable), dtype, [-1], device)
            values.append(nodes.add("Cast", [flat], device, SrcT=dtype, DstT=tf.float64))
            mean = nodes.add("Cast", [f"{parts}:{place}"], device, SrcT=tf.float64, DstT=dtype)
            writes.append(nodes.assign(variable, nodes.reshape(mean, dtype, shape, device)))
        joined = nodes.concat(values, tf.float64, device)
        compat.extend_session(sess, nodes.graph_def)
        read = extension.callable_of(sess, fetches=[joined])
        return read, extension.callable_of(sess, [fed], targets=writes)


runs.STANDARD.append(MovingStatistics)
