"""Finds the cause behind an error from `Session.run`."""

from __future__ import annotations

import time

from graphsync.compat import tf
from graphsync.ops.lowering import waiting
from graphsync.runtime.job import Job
from graphsync.util import errors

_DIAGNOSIS_SECS = 2
_LOST_TASK = (tf.errors.UnavailableError, tf.errors.AbortedError)
_SYMPTOMS = (
    *_LOST_TASK,
    tf.errors.CancelledError,
    tf.errors.OutOfRangeError,
    tf.errors.UnknownError,
)


def explain(job: Job, error: tf.errors.OpError) -> errors.RunError | None:
    """The graphsync error to raise in its place, if there is one."""
    ours = waiting.original_error(error)
    if ours is not None:
        return job.group.to_raise(ours)
    if job.liveness is None or not isinstance(error, _SYMPTOMS):
        return None
    if isinstance(error, _LOST_TASK):
        # TensorFlow says "Socket closed". In a moment we will know whose.
        deadline = time.monotonic() + _DIAGNOSIS_SECS
        while job.failure is None and time.monotonic() < deadline:
            time.sleep(0.05)
        if job.failure is None:
            return errors.PeerFailedError(f"lost the connection to a task: {error.message}")
    return job.failure and job.failure.again()
