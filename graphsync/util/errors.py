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

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args

    def again(self) -> RunError:
        """A fresh copy: raising one instance many times would grow its traceback for ever."""
        return type(self)(*self.args)


class MismatchError(RunError, tf.errors.InvalidArgumentError):
    """The workers disagree on a collective, or their variables differ."""


class PeerFinishedError(RunError, tf.errors.OutOfRangeError):
    """Another worker has finished, so the collective can never complete."""


class PeerFailedError(RunError, tf.errors.UnknownError):
    """A task raised, exited non-zero, was killed or called `abort`."""


class DeadlockError(RunError, tf.errors.UnknownError):
    """Every worker waits, each for a collective that another has not reached."""


class WaitTimeoutError(RunError, tf.errors.DeadlineExceededError):
    """A task did not arrive within the time allowed."""
