"""Starts graphsync's own threads, none of which may die in silence."""

from __future__ import annotations

import threading
from typing import Callable

from graphsync.util.errors import PeerFailedError
from graphsync.util.log import logger

OnFailure = Callable[[PeerFailedError], None]


def guarded(what: str, function: Callable[[], None], on_failure: OnFailure) -> None:
    try:
        function()
    except Exception as error:
        logger.exception("graphsync: %s has failed", what)
        on_failure(PeerFailedError(f"graphsync's {what} failed: {error!r}"))


def start(name: str, function: Callable[[], None], on_failure: OnFailure) -> threading.Thread:
    arguments = (f"{name} thread", function, on_failure)
    thread = threading.Thread(target=guarded, args=arguments, name=f"graphsync-{name}", daemon=True)
    thread.start()
    return thread
