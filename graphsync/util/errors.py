"""What graphsync raises.

An error that can arise inside `Session.run` is also a `tf.errors.OpError`, so one `except`
clause serves graph ops and immediate calls alike. None is an
AbortedError or UnavailableError, because MonitoredSession retries those without limit.
"""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from graphsync.util.base_errors import Error, SetupError


class RunError(Error):
    """An error that is also a `tf.errors.OpError`, made from a message alone."""

    code = tf.errors.UNKNOWN

    def __init__(self, message: str) -> None:
        tf.errors.OpError.__init__(self, None, None, message, self.code)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args

    def again(self) -> RunError:
        """A fresh copy: raising one instance many times would grow its traceback for ever."""
        return type(self)(*self.args)


class MismatchError(RunError, tf.errors.InvalidArgumentError):
    """The workers disagree on a collective, or their variables differ.

    Example:
        try:
            gs.allreduce([0.0] * (1 + gs.rank()))
        except gs.MismatchError as error:
            assert "workers disagree" in str(error)
    """

    code = tf.errors.INVALID_ARGUMENT


class PeerFinishedError(RunError, tf.errors.OutOfRangeError):
    """Another worker has finished, so the collective can never complete.

    Example:
        try:
            for step in range(3 + gs.rank()):
                gs.allreduce(1.0)
        except gs.PeerFinishedError:
            assert step == 3
    """

    code = tf.errors.OUT_OF_RANGE


class PeerFailedError(RunError, tf.errors.UnknownError):
    """A task raised, exited non-zero, was killed or called `abort`.

    Example:
        try:
            gs.barrier()
        except gs.PeerFailedError:
            print("saving what can be saved")
            raise
    """


class DeadlockError(RunError, tf.errors.UnknownError):
    """Every worker waits, each for a collective that another has not reached.

    Example:
        gs.init(deadlock_secs=0.5)
        ops = [gs.allreduce(tf.constant(1.0)) for _ in range(gs.size())]
        with gs.Session() as sess:
            try:
                sess.run(ops[gs.rank()])
            except gs.DeadlockError as error:
                assert "every worker waits" in str(error)
    """


class WaitTimeoutError(RunError, tf.errors.DeadlineExceededError):
    """A task did not arrive within the time allowed.

    Example:
        try:
            gs.barrier("data ready", timeout_secs=600)
        except gs.WaitTimeoutError as error:
            raise SystemExit(f"the data is late: {error}")
    """

    code = tf.errors.DEADLINE_EXCEEDED


class NotAMemberError(RunError, SetupError, tf.errors.InvalidArgumentError):
    """This task is outside the group that it has used."""

    code = tf.errors.INVALID_ARGUMENT
