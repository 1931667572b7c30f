"""graphsync's errors, with the types that Horovod's scripts catch as well."""

from graphsync.compat import tf
from graphsync.util import errors


class MismatchError(errors.MismatchError, tf.errors.FailedPreconditionError):
    """The workers disagree."""


class ArgumentError(errors.RunError, tf.errors.InvalidArgumentError, ValueError):
    """Horovod raises InvalidArgumentError in eager mode, and often ValueError in a graph."""

    code = tf.errors.INVALID_ARGUMENT


class HorovodInternalError(RuntimeError):
    """Scripts import it, to let it pass. graphsync starts the script again, and raises nothing."""


class HostsUpdatedInterrupt(RuntimeError):
    """Scripts import it too, and graphsync never raises it."""

    def __init__(self, skip_sync: bool) -> None:
        self.skip_sync = skip_sync
