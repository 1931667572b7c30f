"""Session hooks that keep the workers together at the start and at the end."""

from __future__ import annotations

import contextlib
from typing import Any

from graphsync.engine.engine import END_OF_TRAINING
from graphsync.engine.exchange import Exchange
from graphsync.ops.barrier import barrier
from graphsync.ops.lowering import py_func
from graphsync.ops.lowering.graph_state import state_of
from graphsync.process.signals import StopSignals
from graphsync.runtime import api
from graphsync.session.initialize import meet
from graphsync.util import errors
from graphsync.util.tf_compat import tf


def refuse_recovery() -> errors.RunError:
    failure = api.current().failure
    return errors.PeerFailedError(
        f"{failure or 'the Session lost a task'}. TensorFlow would now carry on in a new Session, "
        "perhaps from fresh weights. Restart the job instead, to resume from its checkpoint."
    )


class InitBarrierHook(tf.train.SessionRunHook):
    """The init barrier for TensorFlow's own MonitoredTrainingSession, and for Estimators.

    Put it first among the hooks. With no ps, every worker must be a chief to TensorFlow
    (`is_chief=True`), and only worker 0 should be given a `checkpoint_dir`.
    """

    def begin(self) -> None:
        self._has_met = False
        # Left to TensorFlow, a worker that is early would sleep for 30 s.
        if api.current().layout.ps and not api.is_chief():
            barrier("variables ready")

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._has_met:
            raise refuse_recovery()
        self._has_met = True
        if api.current().layout.ps and api.is_chief():
            barrier("variables ready")
        meet(session, None, lambda: None)
        barrier("first step")


class FirstStepHook(tf.train.SessionRunHook):
    """Goes last, so that nobody starts while the chief's hooks still write."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        barrier("first step")


class StopTogetherHook(tf.train.SessionRunHook):
    """Goes first, so that all workers have stopped before any other hook ends."""

    def __init__(self) -> None:
        self._job = api.current()
        self.signals = StopSignals(self._job.request_stop)

    def after_create_session(self, session: Any, coord: Any) -> None:
        self.signals.install()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._job.stop_requested.is_set():
            run_context.request_stop()

    def end(self, session: Any) -> None:
        if state_of(session.graph).has_collectives:
            # This turns the next step of those who still train into an OutOfRangeError.
            request = Exchange([("operation", END_OF_TRAINING)])
            request.key, request.timeout_secs = END_OF_TRAINING, float("inf")
            with contextlib.suppress(errors.PeerFinishedError):
                py_func.call_now(request, "the end of the session")
