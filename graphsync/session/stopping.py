"""Ends a MonitoredSession on the same step on all workers, and after a signal the process too."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Callable, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, tf
from graphsync.engine.request import END_OF_TRAINING
from graphsync.ops.barrier import Barrier
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.graph_state import state_of
from graphsync.process.signals import Stop, StopSignals
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.session import saving
from graphsync.training import slots
from graphsync.util import errors


class _Ending(Barrier):
    """A barrier that turns the next step of those who still train into an OutOfRangeError."""

    def __init__(self, group: Group, stop: Stop | None) -> None:
        super().__init__(group, None, "the end of the session")
        self._stop = stop

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return np.frombuffer(self._stop.encode() if self._stop else b"", np.uint8)


class StopTogetherHook(tf.train.SessionRunHook):
    """Goes first, so that all workers have stopped before any other hook ends."""

    # If not, it steps in only after a signal, and a worker that is done may go on to `join()`.
    always_ends_together = False

    def begin(self) -> None:
        _watch_closing()
        self._job, self._has_run, self.has_ended_together = api.current(), False, False
        self.signals = StopSignals(self._job.request_stop)

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        # Not sooner: if another hook fails to start, the session is never closed.
        if not self._has_run:
            self._has_run = True
            self.signals.install()

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if self._job.stop is not None and not saving.passes_pending(run_context.session):
            run_context.request_stop()

    def end(self, session: BaseSession) -> None:
        job, sharded = self._job, slots.of(session.graph)
        if job.stop is not None or self.always_ends_together or sharded is not None:
            groups = [group for group, part in state_of(session.graph).parts.items() if part.ops]
            with contextlib.suppress(errors.PeerFinishedError):
                endings = [_Ending(group, job.stop) for group in groups]
                for reasons in lower.now_in_each(endings, END_OF_TRAINING):
                    for reason in reasons:
                        job.hear_of_stop(reason.tobytes())
                _check_for_drift(session)
                if sharded is not None:
                    sharded.gather(session, keeps=job.group.is_chief)
                self.has_ended_together = True


def _check_for_drift(session: BaseSession) -> None:
    """Checks for drift before the chief's last save.

    A watch that has had a check is one that all workers have.
    """
    watches = [watch for watch in state_of(session.graph).watches.values() if watch.has_checked]
    for watch in sorted(watches, key=lambda watch: watch.op.record.place):
        if not watch.has_seen_a_join:
            watch.check(session)


@functools.lru_cache(maxsize=None)
def _watch_closing() -> None:
    """Wraps the closing of sessions: no hook is told of an error, or runs after the last save."""
    compat.wrap_monitored_close(_close)


def _close(
    close: Callable[[type | None], None],
    hooks: list[tf.train.SessionRunHook],
    error_type: type | None,
) -> None:
    ours = [hook for hook in hooks if isinstance(hook, StopTogetherHook)]
    if not ours:
        return close(error_type)
    job = api.current()
    hooks.sort(key=lambda hook: hook not in ours)  # TensorFlow puts the chief's own hooks first.
    if job.stop and error_type is RuntimeError and "after should_stop" in str(sys.exc_info()[1]):
        error_type = None  # A loop that counts its steps, and never asks should_stop().
    try:
        close(error_type)
    finally:
        for hook in ours:
            hook.signals.remove()
    if job.stop is not None and error_type is None:
        tf.summary.FileWriterCache.clear()  # This closes the event files.
        job.exit_stopped()
