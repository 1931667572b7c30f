"""graphsync's errors, with the types that Horovod's scripts catch as well."""

from graphsync.compat import tf
from graphsync.util import errors


class MismatchError(errors.MismatchError, tf.errors.FailedPreconditionError):
    """The workers disagree."""


class ArgumentError(errors.RunError, tf.errors.InvalidArgumentError, ValueError):
    """Horovod raises the first in eager mode, and often the second in a graph."""

    code = tf.errors.INVALID_ARGUMENT


class HorovodInternalError(RuntimeError):
    """Scripts import it, to let it pass. graphsync starts the script again, and raises nothing."""


class HostsUpdatedInterrupt(RuntimeError):
    """Likewise."""

    def __init__(self, skip_sync: bool) -> None:
        self.skip_sync = skip_sync
