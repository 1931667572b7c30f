"""Commits the variables of a MonitoredSession as it runs, and restores them after a restart."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable, Iterator, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.cluster import host_daemon
from graphsync.compat import BaseSession, Graph, Operation, RunCall, Tensor, tf
from graphsync.ops import variables
from graphsync.ops.allgather import gather_objects
from graphsync.ops.broadcast import send_object
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.restarts import commits
from graphsync.restarts.iterators import Iterators
from graphsync.restarts.values import SessionValues
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.session import saving
from graphsync.session.hooks import chief_trains
from graphsync.session.stopping import StopTogetherHook
from graphsync.util import errors
from graphsync.util.log import logger

_ASKING_SECS = 0.5  # How often the workers ask whether the job is to change its size.


def install() -> None:
    if host_daemon.current_launch() is not None:
        compat.wrap_monitored_hooks(_with_commits)


def _with_commits(hooks: list[tf.train.SessionRunHook]) -> list[tf.train.SessionRunHook]:
    ours = [hook for hook in hooks if isinstance(hook, StopTogetherHook)]
    if not ours or not commits.are_kept(api.current()):
        return hooks
    committing = _CommitHook(hooks, ours[0])
    return [_RestoreHook(committing), *hooks, committing]


class _Steps(runs.Observer):
    """Counts one thread's runs that every worker makes, and after which a script could resume."""

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.count_runs_of(set())

    def count_runs_of(self, ops: set[Operation]) -> None:
        self.count, self._thread = 0, threading.get_ident()
        self.before_next: Callable[[], None] | None = None
        self._known = runs.Cache(lambda ends: not ops.isdisjoint(ancestry.ancestors(ends)))

    def _is_step(self, ends: Sequence[Operation | Tensor]) -> bool:
        return threading.get_ident() == self._thread and self._known.get(ends)

    def before(self, call: RunCall) -> None:
        if self.before_next is not None and self._is_step(call.ends):
            self.before_next()

    def after(self, call: RunCall, has_failed: bool) -> None:
        if not has_failed and self._is_step(call.ends):
            self.count += 1


class _RestoreHook(tf.train.SessionRunHook):
    """Goes first, so that every other hook starts from the commit."""

    def __init__(self, committing: _CommitHook) -> None:
        self._committing = committing

    def after_create_session(self, session: BaseSession, coord: tf.train.Coordinator) -> None:
        self._committing.restore(session, coord)


class _CommitHook(StopTogetherHook):
    """Goes last, but ends before the chief's save, which may take longer than a host has left."""

    def __init__(self, others: Sequence[tf.train.SessionRunHook], first: StopTogetherHook) -> None:
        self._stoppers = [hook for hook in others if isinstance(hook, tf.train.StopAtStepHook)]
        self._first, self._is_training = first, False

    def begin(self) -> None:
        super().begin()
        self._steps = runs.observer(_Steps, self._job.group)
        self._commits = commits.Commits(self._job)
        runs.observer(Iterators, self._job.group).goes_on_after_reset = True

    def restore(self, session: BaseSession, coord: tf.train.Coordinator) -> None:
        group = self._job.group
        self._values, self._last_steps = SessionValues(group, session), None
        if not chief_trains(group, coord):
            return
        self._session, self._global_step = session, tf.train.get_global_step(session.graph)
        self._is_training = self._choose_steps(session.graph)
        if self._is_training:
            with self._commits.newest() as records:
                if records is None:
                    return
                news = self._load(records) if group.is_chief else None
            is_loaded, self._last_steps = send_object(group, news, 0, commits.KIND)
            if is_loaded:
                self._values.copy_from_chief()

    def _choose_steps(self, graph: Graph) -> bool:
        """Chooses the runs to count: those that move the global step, or else that reduce."""
        group = self._job.group
        saved = {variable.op for variable in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
        writes = filter(ancestry.is_write, graph.get_operations())
        targets = {op: ancestry.written_by(op) for op in writes if ancestry.is_relative(op)}
        step = getattr(self._global_step, "op", None)
        moves = {op for op, variable in targets.items() if variable is step}
        marked = provenance.reductions_by_op(graph)
        reduces = {op for op, each in marked.items() if each.ops and each.group is group}
        updates = {op for op, variable in targets.items() if variable in saved}
        updates.update(ancestry.op_of(op) for op in graph.get_collection(tf.GraphKeys.TRAIN_OP))
        if group.size() == 1:
            reduces = updates
        answers = gather_objects(group, (bool(moves), bool(reduces), bool(updates)), commits.KIND)
        all_move, all_reduce, all_update = map(all, zip(*answers))
        self._steps.count_runs_of(moves if all_move else reduces)
        return all_reduce and all_update  # Workers that never meet have no one state.

    def _read_step(self) -> int | None:
        found = self._global_step
        return None if found is None else int(variables.read(self._session, [found])[0])

    def _load(self, records: Iterator[Any]) -> tuple[bool, list[int | None]]:
        """Restores a commit, unless the session has restored a newer checkpoint.

        Returns whether it has, and the last steps that the StopAtStepHooks had at the commit.
        """
        (step, last_steps), saved = next(records), self._read_step()
        if step is not None and saved is not None and saved > step:
            return False, last_steps
        self._values.write(records)
        at = "" if step is None else f" of step {step}"
        logger.warning("graphsync: resuming from the commit%s", at)
        return True, last_steps

    def _read(self) -> Iterator[Any]:
        yield self._read_step(), list(map(compat.last_step_of, self._stoppers))
        yield from self._values.read()

    def _commit(self, is_new: bool = True) -> None:
        self._values.prepare()
        self._commits.commit(self._read, is_new)

    def after_create_session(self, session: BaseSession, coord: tf.train.Coordinator) -> None:
        if self._is_training:
            self._stoppers = [h for h in self._stoppers if compat.last_step_of(h) is not None]
            # With num_steps, the hook has counted from the commit.
            for hook, last_step in zip(self._stoppers, self._last_steps or ()):
                compat.set_last_step(hook, last_step)
                if (self._read_step() or 0) >= last_step:
                    coord.request_stop()  # It would take one more step before it noticed.
            self._commit(is_new=False)
            self._asks_at, self._asked = 1, (0, time.monotonic())

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._before = self._steps.count

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        count = self._steps.count
        if not self._is_training or count == self._before or count < self._asks_at:
            return
        if saving.passes_pending(run_context.session):
            return
        with contextlib.suppress(errors.PeerFinishedError):
            steps, began = count - self._asked[0], self._asked[1]
            agreed = self._commits.agree(steps / max(1e-6, time.monotonic() - began))
            if agreed.are_all_here and (agreed.is_ending or agreed.is_due):
                self._commit()
                # The script has yet to see this step's results.
                self._steps.before_next = (
                    self._commits.exit_if_resized if agreed.is_ending else None
                )
            self._asks_at = count + max(1, min(4 * steps, int(agreed.note * _ASKING_SECS)))
            self._asked = count, time.monotonic()
        if self._job.stop is not None:
            run_context.request_stop()

    def end(self, session: BaseSession) -> None:
        self._steps.before_next = None
        if self._is_training and self._first.has_ended_together:
            with contextlib.suppress(errors.PeerFinishedError):
                self._commit(is_new=self._steps.count > 0)
