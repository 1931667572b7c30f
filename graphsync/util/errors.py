"""What graphsync raises.

An error that can arise inside `Session.run` is also a `tf.errors.OpError`, so one `except`
clause serves graph ops and immediate calls alike. None is an
AbortedError or UnavailableError, because MonitoredSession retries those without limit.
"""

from __future__ import annotations

from typing import Any

from graphsync.util.tf_compat import tf


class Error(Exception):
    """The base of every graphsync error."""


class SetupError(Error):
    """The job cannot start, or cannot do this, as it was launched or configured."""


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
    """The workers disagree on a collective, or their variables differ."""

    code = tf.errors.INVALID_ARGUMENT


class PeerFinishedError(RunError, tf.errors.OutOfRangeError):
    """Another worker has finished, so the collective can never complete."""

    code = tf.errors.OUT_OF_RANGE


class PeerFailedError(RunError, tf.errors.UnknownError):
    """A task raised, exited non-zero, was killed or called `abort`."""


class DeadlockError(RunError, tf.errors.UnknownError):
    """Every worker waits, each for a collective that another has not reached."""


class WaitTimeoutError(RunError, tf.errors.DeadlineExceededError):
    """A task did not arrive within the time allowed."""

    code = tf.errors.DEADLINE_EXCEEDED


class NotAMemberError(RunError, SetupError, tf.errors.InvalidArgumentError):
    """This task is outside the group that it has used."""

    code = tf.errors.INVALID_ARGUMENT
