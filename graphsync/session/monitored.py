"""TensorFlow's MonitoredTrainingSession, set up for this job."""

from __future__ import annotations

import os
import time
from typing import Any, Iterable

from graphsync.compat import tf
from graphsync.ops import variables
from graphsync.runtime import api
from graphsync.runtime.job import Job
from graphsync.session import initialize
from graphsync.session.hooks import FirstStepHook, InitBarrierHook, refuse_recovery
from graphsync.session.session import Session
from graphsync.session.stopping import StopTogetherHook
from graphsync.util.checks import check_seconds
from graphsync.util.deadline import Deadline

_DEFAULT: Any = object()  # None has a meaning of its own: never.


def MonitoredTrainingSession(
    master: str | None = None,
    is_chief: bool | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    scaffold: tf.train.Scaffold | None = None,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
    chief_only_hooks: Iterable[tf.train.SessionRunHook] | None = None,
    save_checkpoint_secs: float | None = _DEFAULT,
    save_summaries_steps: int | None = _DEFAULT,
    save_summaries_secs: float | None = _DEFAULT,
    config: tf.ConfigProto | None = None,
    stop_grace_period_secs: float = 120,
    log_step_count_steps: int | None = 100,
    max_wait_secs: float | None = 7200,
    save_checkpoint_steps: int | None = _DEFAULT,
    summary_dir: str | os.PathLike[str] | None = None,
    save_graph_def: bool = True,
    *,
    recovery_wait_secs: float = 0.1,
    init_barrier: bool = True,
) -> tf.train.MonitoredSession:
    """TensorFlow's MonitoredTrainingSession for this job, with `master` and `is_chief` filled in.

    Only the chief restores and writes. When one worker stops, be it for a hook, the end of its
    data or a signal, those that train in step with it stop on the same step. After a signal the
    chief saves, and leaving the `with` block ends the process with the signal's status.

    Args:
        recovery_wait_secs: How often a worker checks whether the chief has readied the ps
            variables, for up to `max_wait_secs`. At an init barrier it is told at once.
        init_barrier: Nobody takes a step until all are ready. With no ps there always is one.

    Example:
        step = tf.train.get_or_create_global_step()
        optimizer = gs.DistributedOptimizer(tf.train.AdamOptimizer())
        train_op = optimizer.minimize(tf.square(tf.Variable(1.0)), step)
        with gs.MonitoredTrainingSession(hooks=[tf.train.StopAtStepHook(10)]) as sess:
            while not sess.should_stop():
                sess.run(train_op)
    """
    job = api.current()
    check_seconds("recovery_wait_secs", 0 if recovery_wait_secs is None else recovery_wait_secs)
    check_seconds("max_wait_secs", max_wait_secs)
    if master and tf.compat.as_str(master) != job.session_target():
        raise ValueError(f"master={master!r} is not this task's server: leave it out")
    if is_chief is not None and bool(is_chief) != job.group.is_chief and job.layout.ps:
        raise ValueError(f"is_chief={is_chief} is wrong for {job.layout.me}: leave it out")
    scaffold = scaffold or tf.train.Scaffold()
    hooks = list(hooks or ())
    init_barrier = init_barrier or not job.layout.ps
    init_barrier |= any(isinstance(hook, InitBarrierHook) for hook in hooks)
    hooks = [hook for hook in hooks if not isinstance(hook, InitBarrierHook)]
    checkpoint_dir = checkpoint_dir and os.fspath(checkpoint_dir)

    if job.group.rank() == 0:
        writers = list(chief_only_hooks or ())
        summary_dir = os.fspath(summary_dir or checkpoint_dir or "")
        if summary_dir and log_step_count_steps and log_step_count_steps > 0:
            writers.append(tf.train.StepCounterHook(log_step_count_steps, output_dir=summary_dir))
        period = _period(save_summaries_steps, save_summaries_secs, {"save_steps": 100})
        if summary_dir and period:
            writers.append(
                tf.train.SummarySaverHook(scaffold=scaffold, output_dir=summary_dir, **period)
            )
        period = _period(save_checkpoint_steps, save_checkpoint_secs, {"save_secs": 600})
        if checkpoint_dir and period:
            if not save_graph_def:
                period["save_graph_def"] = False
            writers.append(
                tf.train.CheckpointSaverHook(checkpoint_dir, scaffold=scaffold, **period)
            )
        hooks = writers + hooks
    else:
        hooks = [hook for hook in hooks if not isinstance(hook, tf.train.CheckpointSaverHook)]

    creator = _Creator(
        job, scaffold, config, checkpoint_dir, init_barrier, recovery_wait_secs, max_wait_secs
    )
    if init_barrier:
        hooks.append(FirstStepHook(job.group))
    return _MonitoredSession(creator, hooks, stop_grace_period_secs)


def _period(steps: int | None, secs: float | None, default: dict[str, Any]) -> dict[str, Any]:
    """The keywords that tell a hook how often to save. There are none for never."""
    if steps is _DEFAULT and secs is _DEFAULT:
        return default
    given = {"save_steps": steps, "save_secs": secs}
    return {
        key: value for key, value in given.items() if value is not _DEFAULT and value and value > 0
    }


class _MonitoredSession(tf.train.MonitoredSession):
    def __init__(
        self, creator: _Creator, hooks: list[tf.train.SessionRunHook], stop_grace_period_secs: float
    ) -> None:
        first = StopTogetherHook()
        first.always_ends_together = True
        super().__init__(creator, [first, *hooks], stop_grace_period_secs)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, tf.errors.OutOfRangeError):
            kind = tf.errors.OutOfRangeError  # TensorFlow stops cleanly on this exact class only.
        return super().__exit__(kind, error, trace)


class _Creator(tf.train.SessionCreator):
    def __init__(
        self,
        job: Job,
        scaffold: tf.train.Scaffold,
        config: tf.ConfigProto | None,
        checkpoint_dir: str | os.PathLike[str] | None,
        init_barrier: bool,
        recovery_wait_secs: float,
        max_wait_secs: float | None,
    ) -> None:
        self._scaffold, self._config, self._checkpoint_dir = scaffold, config, checkpoint_dir
        self._init_barrier = init_barrier
        self._recovery_wait_secs, self._max_wait_secs = recovery_wait_secs, max_wait_secs
        self.job, self._used = job, False

    def create_session(self) -> Session:
        if self._used:
            raise refuse_recovery(self.job)
        self._used = True
        scaffold = self._scaffold
        scaffold.finalize()
        sess = Session(self._config)

        def fresh_start() -> None:
            sess.run(scaffold.init_op, scaffold.init_feed_dict)
            if scaffold.init_fn is not None:
                scaffold.init_fn(sess)

        def chief_part() -> str | None:
            return initialize.prepare(
                self.job, sess, self._checkpoint_dir, scaffold.saver, fresh_start
            )

        if self._init_barrier:
            limit = self._max_wait_secs or float("inf")
            initialize.copy_from_chief(
                self.job.group, sess, chief_part, None, scaffold.saver, limit
            )
        elif self.job.group.is_chief:
            chief_part()
        else:
            self._wait_for_ps(sess)
        initialize.fill_in(sess)
        sess.run(scaffold.local_init_op, getattr(scaffold, "local_init_feed_dict", None))
        return sess

    def _wait_for_ps(self, sess: Session) -> None:
        missing = [variable for variable in tf.global_variables() if variables.is_on_ps(variable)]
        deadline = Deadline(self._max_wait_secs, "max_wait_secs")
        while True:
            missing = variables.uninitialized(sess, missing)
            if not missing:
                return
            deadline.check(f"the chief to initialize {variables.name_of(missing[0])}")
            left = (self._max_wait_secs or float("inf")) - deadline.waited
            time.sleep(max(0, min(self._recovery_wait_secs, left)))
