"""Shows each run of a graph that graphsync has a part in to that graph's observers.

Nothing inside a graph can tell that its run has failed or timed out, or what else the run does, or
can read a variable without further ops.
"""

from __future__ import annotations

import threading
import time
from typing import Any, Callable, Generic, Sequence, TypeVar

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import BaseSession, Graph, Operation, RunCall, Tensor, tf
from graphsync.ops.lowering import waiting
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.util.errors import MismatchError

_MOST_KINDS_OF_RUN = 256  # Some scripts build a new op for every run.
Found = TypeVar("Found")


class Observer:
    """Sees each run of one graph."""

    serves_one_worker = False
    replaces_runs = False  # Its `reroute` does not pass them on, and so has to come last.

    def __init__(self, group: Group, state: GraphState) -> None:
        self.group, self.state = group, state

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        """Sees new ops, which the Session has yet to be given, and which can still be changed."""

    def before(self, call: RunCall) -> None:
        """Sees a run that is about to begin, and may refuse it by raising."""

    def reroute(self, run: compat.Run) -> compat.Run:
        """What is to make the run, in place of `run`."""
        return run

    def after(self, call: RunCall, has_failed: bool) -> None:
        """Sees a run that has ended."""


class Cache(Generic[Found]):
    """What `look_at` has found out about each kind of run, from lists of its ops and tensors."""

    def __init__(self, look_at: Callable[..., Found]) -> None:
        self._look_at = look_at
        self._found: dict[Any, tuple[Any, Found]] = {}

    def get(self, *lists: Sequence[Operation | Tensor]) -> Found:
        key = tuple([tuple(map(id, each)) for each in lists])
        entry = self._found.get(key)
        if entry is None:
            if len(self._found) > _MOST_KINDS_OF_RUN:
                self._found.clear()
            kept = list(map(list, lists))  # So that their ids stay theirs.
            entry = self._found[key] = kept, self._look_at(*kept)
        return entry[1]


ObserverType = TypeVar("ObserverType", bound=Observer)
STANDARD: list[type[Observer]] = []  # Every graph has these.
_preparing = threading.RLock()


def watch(group: Group, graph: Graph | None = None) -> GraphState:
    """Has the graph's runs observed from now on, and returns its state."""
    state = state_of(graph)
    if state.group is not group.job_group:
        state.group, state.observers, state.version = group.job_group, {}, 0
        compat.intercept_runs(_observed)
        for kind in STANDARD:
            if state.group.size() > 1 or kind.serves_one_worker:
                observer(kind, group, graph)
    return state


def observer(kind: type[ObserverType], group: Group, graph: Graph | None = None) -> ObserverType:
    """The graph's one observer of that kind, which is made if there is none yet."""
    state = watch(group, graph)
    if kind not in state.observers:
        new, old = {kind: kind(group.job_group, state)}, state.observers
        state.observers = {**new, **old} if kind.replaces_runs else {**old, **new}
    return state.observers[kind]


def _observed(original: compat.Run) -> compat.Run:
    def run(call: RunCall) -> list[Any]:
        # A small step notices each microsecond that is spent here.
        state = getattr(call.sess.graph, "_graphsync", None)
        if state is None or state.group is None:
            return original(call)
        if state.version != state.graph.version:
            _prepare(state, call.sess)
        proceed, observers = original, state.observers.values()
        for each in observers:
            each.before(call)
            proceed = each.reroute(proceed)
        began = time.time()
        try:
            results = proceed(call)
        except tf.errors.OpError as error:
            for each in observers:
                each.after(call, True)
            _note_failure(state, error, began, call.ends)
            raise
        for each in observers:
            each.after(call, False)
        return results

    return run


def _prepare(state: GraphState, sess: BaseSession) -> None:
    with _preparing:
        version, ops = state.graph.version, compat.ops_after(state.graph, state.version)
        for each in state.observers.values():
            each.prepare(sess, ops)
        state.version = version


def _note_failure(
    state: GraphState, error: tf.errors.OpError, began: float, ends: Sequence[Operation | Tensor]
) -> None:
    """Counts a run that has failed after its collectives began, which the peers may have ended."""
    assert state.group is not None
    ours = waiting.original_error(error)
    if type(ours) is MismatchError and state.group.job_wide.mismatch_type is not MismatchError:
        raise state.group.to_raise(ours) from None
    if ours is None and state.step_id is not None:
        for group, part in list(state.parts.items()):
            has_posted = max(part.record.step_id, part.step_id) >= began  # A step id is a time.
            if has_posted and state.step_id.op in ancestry.ancestors(ends):
                group.engine.count_failed_runs(group.engine.failed_runs + 1)
