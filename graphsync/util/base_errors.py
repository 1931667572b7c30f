"""The errors that need no TensorFlow, so that the launcher starts without importing it."""


class Error(Exception):
    """The base of every graphsync error.

    Example:
        try:
            gs.broadcast(0, root=gs.rank())
        except gs.Error as error:
            print(error)
    """


class SetupError(Error):
    """The job cannot start, or cannot do this, as it was launched or configured.

    Example:
        gs.init()
        try:
            gs.init(num_ps=1)
        except gs.SetupError as error:
            assert "already called" in str(error)
    """
