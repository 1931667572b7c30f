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
from graphsync.compat import BaseSession, Graph, Operation, Tensor, tf
from graphsync.ops.lowering import waiting
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.util.errors import MismatchError

_MOST_KINDS_OF_RUN = 256  # Some scripts build a new op for every run.
Found = TypeVar("Found")


class Observer:
    """Sees each run of one graph. `ends` are a run's targets and fetches."""

    serves_one_worker = False
    replaces_runs = False  # Its `reroute` does not pass them on, and so has to come last.

    def __init__(self, group: Group, state: GraphState) -> None:
        self.group, self.state = group, state

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        """Sees new ops, which the Session has yet to be given, and which can still be changed."""

    def before(self, sess: BaseSession, ends: Sequence[Operation | Tensor], feeds: Any) -> None:
        """It may refuse the run."""

    def reroute(self, run: compat.Run) -> compat.Run:
        return run

    def after(
        self, sess: BaseSession, ends: Sequence[Operation | Tensor], has_failed: bool
    ) -> None:
        pass


class Cache(Generic[Found]):
    """What `look_at` has found out about each kind of run, from lists of its ops and tensors."""

    def __init__(self, look_at: Callable[..., Found]) -> None:
        self._look_at = look_at
        self._found: dict[Any, tuple[Any, Found]] = {}

    def get(self, *lists: Sequence[Any]) -> Found:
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
    state = state_of(graph)
    if state.group is not group.job_group:
        state.group, state.observers, state.version = group.job_group, {}, 0
        compat.intercept_runs(_observed)
        for kind in STANDARD:
            if state.group.size() > 1 or kind.serves_one_worker:
                observer(kind, group, graph)
    return state


def observer(kind: type[ObserverType], group: Group, graph: Graph | None = None) -> ObserverType:
    state = watch(group, graph)
    if kind not in state.observers:
        new, old = {kind: kind(group.job_group, state)}, state.observers
        state.observers = {**new, **old} if kind.replaces_runs else {**old, **new}
    return state.observers[kind]


def _observed(original: compat.Run) -> compat.Run:
    def run(
        sess: BaseSession, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
    ) -> Any:
        """A small step notices each microsecond that is spent here."""
        state = getattr(sess.graph, "_graphsync", None)
        if state is None or state.group is None:
            return original(sess, handle, targets, fetches, feeds, *rest)
        if state.version != state.graph.version:
            _prepare(state, sess)
        proceed, ends, observers = original, [*targets, *fetches], state.observers.values()
        for each in observers:
            each.before(sess, ends, feeds)
            proceed = each.reroute(proceed)
        began = time.time()
        try:
            results = proceed(sess, handle, targets, fetches, feeds, *rest)
        except tf.errors.OpError as error:
            for each in observers:
                each.after(sess, ends, True)
            _note_failure(state, error, began, ends)
            raise
        for each in observers:
            each.after(sess, ends, False)
        return results

    return run


def _prepare(state: GraphState, sess: BaseSession) -> None:
    with _preparing:
        version, ops = state.graph.version, compat.ops_after(state.graph, state.version)
        for each in state.observers.values():
            each.prepare(sess, ops)
        state.version = version


def _note_failure(
    state: Any, error: tf.errors.OpError, began: float, ends: Sequence[Operation | Tensor]
) -> None:
    ours = waiting.original_error(error)
    if type(ours) is MismatchError and state.group.mismatch_type is not MismatchError:
        raise state.group.to_raise(ours) from None
    if ours is None:
        for group, part in list(state.parts.items()):
            has_posted = max(part.record.step_id, part.step_id) >= began  # A step id is a time.
            if has_posted and state.step_id.op in ancestry.ancestors(ends):
                group.engine.count_failed_runs(group.engine.failed_runs + 1)
