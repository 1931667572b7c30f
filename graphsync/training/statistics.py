"""Averages the moving statistics of batch norm over the workers, after each step.

Each worker moves them by its own rows, and only the chief's are saved. For those on a ps, see
ps/statistics.py.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance, statistics
from graphsync.compat import BaseSession, Operation, RunCall, Tensor, tf
from graphsync.ops import variables
from graphsync.ops.averaging import Average
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.ops.lowering.identity import Op
from graphsync.runtime.group import Group


class _Wanted(NamedTuple):
    """Variables that are averaged after each run in which the collective has communicated."""

    collective: Op
    variables: tuple[Operation, ...]


class MovingStatistics(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._sources: dict[Operation, set[Operation]] = {}  # A variable's batch statistics.
        self._steps = runs.Cache(self._look_at)

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        if any(op.type.startswith("Assign") or ancestry.calls_functions(op.type) for op in ops):
            saved = self.state.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            own = [v for v in filter(compat.is_variable, saved) if not variables.is_on_ps(v)]
            for variable, sources in statistics.find(ops, own).items():
                self._sources.setdefault(variable, set()).update(sources)

    def _look_at(self, ends: Sequence[Operation | Tensor]) -> list[_Wanted]:
        reductions = provenance.syncs_among(self.state.graph, ancestry.ancestors(ends))
        wanted, left = [], sorted(self._sources, key=compat.serial_number)
        for reduction in filter(_averages, reductions):
            forward = ancestry.ancestors(reduction.given)
            own = [variable for variable in left if not forward.isdisjoint(self._sources[variable])]
            left = [variable for variable in left if variable not in own]
            if own:
                wanted.append(_Wanted(reduction.ops[0], tuple(own)))
        return wanted

    def reroute(self, run: compat.Run) -> compat.Run:
        return functools.partial(self._run, run) if self._sources else run

    def _run(self, run: compat.Run, call: RunCall) -> list[Any]:
        wanted = self._steps.get(call.ends)
        posts = [each.collective.record.posts for each in wanted]
        results = run(call)
        for each, before in zip(wanted, posts):
            if each.collective.record.posts != before:
                _average_for(call.sess, each).run()
        return results


def _averages(reduction: provenance.Reduction) -> bool:
    return reduction.options is not None and reduction.options.averages_statistics


def _average_for(sess: BaseSession, wanted: _Wanted) -> Average:
    loaded = vars(sess).setdefault("_graphsync_averages", {})
    if wanted not in loaded:
        held = [op.node_def for op in wanted.variables]
        loaded[wanted] = Average(weakref.proxy(sess), wanted.collective, held, held)
    return loaded[wanted]


runs.STANDARD.append(MovingStatistics)
