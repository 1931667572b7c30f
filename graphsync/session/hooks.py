"""Session hooks that keep the workers together at the start."""

from __future__ import annotations

from graphsync.compat import BaseSession, tf
from graphsync.engine.request import START_OF_TRAINING
from graphsync.ops.barrier import Barrier
from graphsync.ops.lowering import lower
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job
from graphsync.session import estimator
from graphsync.session.initialize import copy_from_chief
from graphsync.session.stopping import StopTogetherHook
from graphsync.util import errors, frames
from graphsync.util.log import logger

estimator.install()


def refuse_recovery(job: Job) -> errors.RunError:
    return errors.PeerFailedError(
        f"{job.failure or 'the Session lost a task'}. TensorFlow would now carry on in a new "
        "Session, perhaps from fresh weights. Restart the job instead, to resume from its "
        "checkpoint."
    )


def chief_trains(group: Group, coord: tf.train.Coordinator) -> bool:
    """Whether the chief takes part in this call of `Estimator.train`.

    An Estimator whose own folder is at `max_steps` returns at once, and calls no hook.
    If the chief's has, this stops the worker's too. It is for a hook that `model_fn` makes, which
    `train` cannot see.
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


class InitBarrierHook(StopTogetherHook):
    """The init barrier for TensorFlow's own MonitoredTrainingSession, and for Estimators.

    Put it first among the hooks. With no ps, every worker must be a chief to TensorFlow
    (`is_chief=True`), and only worker 0 should be given a `checkpoint_dir`. After a signal it stops
    all workers on one step, lets the chief save, and exits with the signal's status.

    Example:
        weight = tf.Variable(float(gs.rank()))
        with tf.train.MonitoredTrainingSession(hooks=[gs.InitBarrierHook()]) as sess:
            assert sess.run(weight) == 0
    """

    def begin(self) -> None:
        super().begin()
        self._has_met = False
        # Left to TensorFlow, a worker that is early would sleep for 30 s.
        if self._job.layout.ps and not self._job.group.is_chief:
            lower.now(Barrier(self._job.group, "variables ready"))

    def after_create_session(self, session: BaseSession, coord: tf.train.Coordinator) -> None:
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

    def after_create_session(self, session: BaseSession, coord: tf.train.Coordinator) -> None:
        lower.now(Barrier(self._group, "first step"))
