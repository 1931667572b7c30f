"""Sees each run of a graph that holds collectives, in whatever kind of Session.

Nothing inside a graph can tell that its run has failed or timed out, or can read a variable
without further ops. So one private method of TensorFlow's Session is wrapped.
"""

from __future__ import annotations

import functools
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
    tf_compat.wrap_session_run(_run)


def _run(run: Callable[[], Any], sess: Any, fetches: Sequence[Any]) -> Any:
    state = getattr(sess.graph, "_graphsync", None)
    if state is None or state.group is None:
        return run()
    if state.before_run:
        state.before_run = [check for check in state.before_run if check(sess, fetches)]
    posts = [(group, part, part.record.posts) for group, part in list(state.parts.items())]
    try:
        results = run()
    except tf.errors.OpError as error:
        ours = waiting.original_error(error)
        if type(ours) is MismatchError and state.group.mismatch_type is not MismatchError:
            raise state.group.to_raise(ours) from None
        for group, part, before in posts if ours is None else ():
            if part.record.posts != before and state.step_id.op in provenance.ancestors(fetches):
                group.engine.count_failed_runs(group.engine.failed_runs + 1)
        raise
    if state.after_run:
        checks, state.after_run = state.after_run, []  # They run the Session themselves.
        state.after_run += [check for check in checks if check(sess, fetches)]
    return results
