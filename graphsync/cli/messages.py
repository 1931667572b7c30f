"""What `graphsync run` tells the user."""

import sys


def say(message: str) -> None:
    """Prints a message and flushes it.

    Before Python 3.9, stderr is buffered in blocks when it goes to a file.
    """
    print(f"graphsync run: {message}", file=sys.stderr, flush=True)
