"""Session hooks that keep the workers together at the start and at the end."""

from __future__ import annotations

import contextlib
from typing import Any

from graphsync.engine.request import END_OF_TRAINING, START_OF_TRAINING
from graphsync.ops.barrier import Barrier
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.graph_state import state_of
from graphsync.process.signals import StopSignals
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job
from graphsync.session.initialize import copy_from_chief
from graphsync.util import errors, frames
from graphsync.util.log import logger
from graphsync.util.tf_compat import tf


def refuse_recovery(job: Job) -> errors.RunError:
    return errors.PeerFailedError(
        f"{job.failure or 'the Session lost a task'}. TensorFlow would now carry on in a new "
        "Session, perhaps from fresh weights. Restart the job instead, to resume from its "
        "checkpoint."
    )


def chief_trains(group: Group, coord: Any) -> bool:
    """An Estimator whose own folder is at `max_steps` returns at once, and calls no hook.

    If the chief's has, this stops the worker's too.
    """
    if not any(
        "input_fn" in local and local.get("max_steps") for local in frames.callers(["train"])
    ):
        return True
    try:
        lower.now(Barrier(group, None, "the start of training"), key=START_OF_TRAINING)
    except errors.PeerFinishedError:
        if group.is_chief:
            raise
        logger.warning(
            "graphsync: worker %d skips this call of train, as the chief has gone on without it. "
            "The chief's model_dir is probably at max_steps.",
            group.rank(),
        )
        coord.request_stop()
        return False
    return True


class InitBarrierHook(tf.train.SessionRunHook):
    """The init barrier for TensorFlow's own MonitoredTrainingSession, and for Estimators.

    Put it first among the hooks. With no ps, every worker must be a chief to TensorFlow
    (`is_chief=True`), and only worker 0 should be given a `checkpoint_dir`.

    Example:
        weight = tf.Variable(float(gs.rank()))
        with tf.train.MonitoredTrainingSession(hooks=[gs.InitBarrierHook()]) as sess:
            assert sess.run(weight) == 0
    """

    def begin(self) -> None:
        self._job, self._has_met = api.current(), False
        # Left to TensorFlow, a worker that is early would sleep for 30 s.
        if self._job.layout.ps and not self._job.group.is_chief:
            lower.now(Barrier(self._job.group, "variables ready"))

    def after_create_session(self, session: Any, coord: Any) -> None:
        group = self._job.group
        if self._has_met:
            raise refuse_recovery(self._job)
        self._has_met = True
        if self._job.layout.ps and group.is_chief:
            lower.now(Barrier(group, "variables ready"))
        if chief_trains(group, coord):
            savers = session.graph.get_collection(tf.GraphKeys.SAVERS)
            copy_from_chief(group, session, saver=savers[0] if savers else None)
            lower.now(Barrier(group, "first step"))


class FirstStepHook(tf.train.SessionRunHook):
    """Goes last, so that nobody starts while the chief's hooks still write."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def after_create_session(self, session: Any, coord: Any) -> None:
        lower.now(Barrier(self._group, "first step"))


class StopTogetherHook(tf.train.SessionRunHook):
    """Goes first, so that all workers have stopped before any other hook ends."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.signals = StopSignals(self._job.request_stop)

    def after_create_session(self, session: Any, coord: Any) -> None:
        self.signals.install()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._job.stop_requested.is_set():
            run_context.request_stop()

    def end(self, session: Any) -> None:
        # This turns the next step of those who still train into an OutOfRangeError.
        groups = [group for group, part in state_of(session.graph).parts.items() if part.ops]
        endings = [Barrier(group, None, "the end of the session") for group in groups]
        with contextlib.suppress(errors.PeerFinishedError):
            lower.now_in_each(endings, END_OF_TRAINING)
