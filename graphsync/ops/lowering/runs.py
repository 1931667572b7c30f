"""Sees each run of a graph that holds collectives, in whatever kind of Session.

Nothing inside a graph can tell that its run has failed or timed out, or can read a variable
without further ops. So one private method of TensorFlow's Session is wrapped.
"""

from __future__ import annotations

import functools
import time
from typing import Any, Callable, Sequence

from graphsync.ops.lowering import first_steps, provenance, waiting
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.util import tf_compat
from graphsync.util.errors import MismatchError
from graphsync.util.tf_compat import Graph, tf


def watch(group: Group, graph: Graph | None = None) -> GraphState:
    state, group = state_of(graph), group.job_group
    state.group = group
    _install()
    if group.size() > 1:  # What has just been built is checked anew.
        checks = state.built.setdefault("checks", first_steps.Checks(group, state))
        state.after_run = [checks.again()]
    return state


@functools.lru_cache(maxsize=None)
def _install() -> None:
    tf_compat.wrap_session_run(_watched)


def _watched(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(sess: Any, handle: Any, targets: Any, fetches: Any, *rest: Any) -> Any:
        """A small step notices each microsecond that is spent here."""
        state = getattr(sess.graph, "_graphsync", None)
        if state is None or state.group is None:
            return original(sess, handle, targets, fetches, *rest)
        if state.before_run:
            ends = [*targets, *fetches]
            state.before_run = [check for check in state.before_run if check(sess, ends)]
        began = time.time()
        try:
            results = original(sess, handle, targets, fetches, *rest)
        except tf.errors.OpError as error:
            _note_failure(state, error, began, [*targets, *fetches])
            raise
        if state.after_run:
            checks, state.after_run = state.after_run, []  # They run the Session themselves.
            state.after_run += [check for check in checks if check(sess, [*targets, *fetches])]
        return results

    return run


def _note_failure(state: Any, error: tf.errors.OpError, began: float, ends: Sequence[Any]) -> None:
    ours = waiting.original_error(error)
    if type(ours) is MismatchError and state.group.mismatch_type is not MismatchError:
        raise state.group.to_raise(ours) from None
    for group, part in list(state.parts.items()) if ours is None else ():
        has_posted = max(part.record.step_id, part.step_id) >= began  # A step id is a time.
        if has_posted and state.step_id.op in provenance.ancestors(ends):
            group.engine.count_failed_runs(group.engine.failed_runs + 1)
