"""Keeps checkpoints from holding weights that have drifted, or half of an accumulation."""

from __future__ import annotations

import functools
import threading
from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import Operation, tf
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.util.errors import SetupError


class _Thread(threading.local):
    is_ending = False  # No further pass will come, so the last update is all that there is to save.


_thread = _Thread()


def passes_pending(sess: Any) -> int:
    """How many have been accumulated since the last update."""
    counts = state_of(sess.graph).pass_counts
    try:
        values = compat.raw_session(sess).run([count for count, _ in counts]) if counts else []
    except tf.errors.FailedPreconditionError:  # They have yet to be initialised.
        return 0
    return max((value % passes for value, (_, passes) in zip(values, counts)), default=0)


class SaveChecks(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._saves: set[Operation] = set()

    def prepare(self, sess: Any, ops: Sequence[Operation]) -> None:
        fresh = [op for op in ops if op.type == "SaveV2"]
        self._saves = ancestry.descendants([*self._saves, *fresh], ops)
        if self.state.watches or self.state.pass_counts:
            _guard_saver_hooks()

    def before(self, sess: Any, ends: Sequence[Any], feeds: Any) -> None:
        if self.state.pass_counts and any(getattr(end, "op", end) in self._saves for end in ends):
            pending = 0 if _thread.is_ending else passes_pending(sess)
            if pending:
                raise SetupError(
                    f"this checkpoint would lose {pending} pass(es) that accumulate= has added up "
                    "and not yet applied, so it has not been written. Save right after an update: "
                    "when the runs of the train op are a multiple of accumulate."
                )


runs.STANDARD.append(SaveChecks)


@functools.lru_cache(maxsize=None)
def _guard_saver_hooks() -> None:
    compat.patch(tf.train.CheckpointSaverHook, "before_run", _before)
    compat.patch(tf.train.CheckpointSaverHook, "after_run", _after)
    compat.patch(tf.train.CheckpointSaverHook, "end", _end)


def _before(original: Any, hook: Any, context: Any) -> Any:
    """It asks for a check for drift in the step after which it will save."""
    watches = state_of(context.session.graph).watches.values()
    # The hook learns the step from before each run, or from after it.
    step = vars(hook).get("_graphsync_step")
    hook._graphsync_has_asked = step is None or compat.is_save_due(hook, step + 1)
    for watch in watches if hook._graphsync_has_asked else ():
        watch.ask()
    return original(hook, context)


def _after(original: Any, hook: Any, context: Any, values: Any) -> None:
    hook._graphsync_step = values.results
    is_ready = vars(hook).get("_graphsync_has_asked", True)
    if (
        compat.is_save_due(hook, values.results)
        and is_ready
        and not passes_pending(context.session)
    ):
        original(hook, context, values)


def _end(original: Any, hook: Any, session: Any) -> None:
    _thread.is_ending = True
    try:
        original(hook, session)
    finally:
        _thread.is_ending = False
