"""What `--auto` tells the user."""

from __future__ import annotations

import os
import sys
import time
from typing import Any, NoReturn

import graphsync as gs
from graphsync.cluster import launcher, world
from graphsync.process.exits import exit_now
from graphsync.util import frames

_said: set[str] = set()
_CHIEFS_TURN_SECS = 5


def here() -> str:
    return next(frames.user_lines(), "no line of the script")


def line_of(op: Any) -> str:
    """The script's line that has built it."""
    lines = [(frame[0], frame[1]) for frame in op.traceback if frames.is_users(frame[0])]
    return f"{os.path.basename(lines[-1][0])}:{lines[-1][1]}" if lines else here()


def say(change: str, line: str | None = None) -> None:
    """The chief says each thing once."""
    text = f"graphsync --auto: {line or here()}: {change}"
    if text not in _said and gs.is_initialized() and gs.is_chief():
        _said.add(text)
        print(text, file=sys.stderr, flush=True)


def stop(message: str, status: int = 1) -> NoReturn:
    """Ends the job. An exception would not do, as old scripts catch everything."""
    if launcher.is_later_rank():
        time.sleep(_CHIEFS_TURN_SECS)  # It has most likely found the same, and one copy is enough.
    print(f"graphsync: {message}", file=sys.stderr, flush=True)
    world.abort_launch(status)
    exit_now(status)
