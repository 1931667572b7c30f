"""graphsync's errors, with the types that Horovod's scripts catch as well."""

from graphsync.compat import tf
from graphsync.util import errors


class MismatchError(errors.MismatchError, tf.errors.FailedPreconditionError):
    """The workers disagree."""


class ArgumentError(errors.RunError, tf.errors.InvalidArgumentError, ValueError):
    """Horovod raises the first in eager mode, and often the second in a graph."""

    code = tf.errors.INVALID_ARGUMENT
