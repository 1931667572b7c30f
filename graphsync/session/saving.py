"""Keeps drifted weights, half an accumulation and shares of slots out of checkpoints."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import BaseSession, Method, Operation, RunCall, tf
from graphsync.ops import variables
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.training import slots
from graphsync.training.accumulation import PassCount
from graphsync.util.base_errors import SetupError


class _Thread(threading.local):
    is_ending = False  # No further pass will come, so the last update is all that there is to save.


_thread = _Thread()


def passes_pending(sess: BaseSession) -> int:
    """How many passes have been accumulated since the last update."""
    return max((passes for _, passes in _pending(sess)), default=0)


def _pending(sess: BaseSession) -> list[tuple[PassCount, int]]:
    """The accumulations that are between two updates, with their passes so far."""
    counts = state_of(sess.graph).pass_counts
    try:
        values = compat.raw_session(sess).run([each.variable for each in counts]) if counts else []
    except tf.errors.FailedPreconditionError:  # They have yet to be initialised.
        return []
    found = [(count, value % count.passes) for count, value in zip(counts, values)]
    return [(count, passes) for count, passes in found if passes]


class SaveChecks(runs.Observer):
    serves_one_worker = True

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._saves: set[Operation] = set()

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        fresh = [op for op in ops if op.type == "SaveV2"]
        self._saves = ancestry.descendants([*self._saves, *fresh], ops)
        if self.state.watches or self.state.pass_counts or slots.of(self.state.graph):
            _guard_saver_hooks()

    def reroute(self, run: compat.Run) -> compat.Run:
        return functools.partial(self._run, run) if self.state.pass_counts else run

    def _run(self, run: compat.Run, call: RunCall) -> list[Any]:
        """Refuses a save in the middle of an accumulation, unless the step counts every pass.

        Such a step is saved as of the last update, like the weights. A job that resumes then makes
        those passes again.
        """
        sess = call.sess
        is_save = any(ancestry.op_of(end) in self._saves for end in call.ends)
        pending = _pending(sess) if is_save and not _thread.is_ending else []
        for count, passes in pending:
            if not count.may_be_saved:
                raise SetupError(
                    f"this checkpoint would lose {passes} pass(es) that accumulate= has added up "
                    "and not yet applied, so it has not been written. Save right after an update: "
                    "when the runs of the train op are a multiple of accumulate."
                )
        ahead = [(step, passes) for count, passes in pending for step in count.steps]
        with contextlib.ExitStack() as afterwards:
            for step, passes in ahead:
                value = variables.read(sess, [step])[0].copy()
                variables.write(sess, [step], [value - passes])
                afterwards.callback(variables.write, sess, [step], [value])
            return run(call)


runs.STANDARD.append(SaveChecks)


@functools.lru_cache(maxsize=None)
def _guard_saver_hooks() -> None:
    compat.patch(tf.train.CheckpointSaverHook, "before_run", _before)
    compat.patch(tf.train.CheckpointSaverHook, "after_run", _after)
    compat.patch(tf.train.CheckpointSaverHook, "end", _end)


class _NextSave:
    """What a saver hook waits for."""

    def __init__(self) -> None:
        self.step: int | None = None  # That from before the last run, or from after it.
        self.asked_at = self.due_at = float("inf")


def _reductions(sess: BaseSession) -> int:
    return sum(watch.op.record.posts for watch in state_of(sess.graph).watches.values())


def _before(
    original: Method, hook: tf.train.CheckpointSaverHook, context: tf.train.SessionRunContext
) -> tf.train.SessionRunArgs:
    """Wraps a saver hook's `before_run`.

    It asks for a check for drift in the step before a save.
    """
    save = vars(hook).setdefault("_graphsync_save", _NextSave())
    if save.step is None or compat.is_save_due(hook, save.step + 1):
        for watch in state_of(context.session.graph).watches.values():
            watch.ask()
        save.asked_at = min(save.asked_at, _reductions(context.session))
        sharded = slots.of(context.session.graph)
        if sharded is not None:
            sharded.ask()
    return original(hook, context)


def _after(
    original: Method,
    hook: tf.train.CheckpointSaverHook,
    context: tf.train.SessionRunContext,
    values: tf.train.SessionRunValues,
) -> None:
    """Wraps a saver hook's `after_run`: it puts a save off until the variables are fit for one."""
    sess, save = context.session, vars(hook).setdefault("_graphsync_save", _NextSave())
    save.step = step = values.results
    sharded = slots.of(sess.graph)
    if sharded is not None and not sharded.are_whole(sess):
        return
    if compat.is_save_due(hook, step):
        save.due_at = min(save.due_at, step)
        # If the step grows with no reduction, the script trains in some other way.
        is_ready = _reductions(sess) > save.asked_at or step > save.due_at + 1
        if (state_of(sess.graph).watches and not is_ready) or passes_pending(sess):
            return
    original(hook, context, values)
    if not compat.is_save_due(hook, step):
        save.asked_at = save.due_at = float("inf")


def _end(original: Method, hook: tf.train.CheckpointSaverHook, session: BaseSession) -> None:
    _thread.is_ending = True
    try:
        original(hook, session)
    finally:
        _thread.is_ending = False
