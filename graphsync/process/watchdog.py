"""The last resort when a job has failed and a Session goes on waiting."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Callable

from graphsync.process.exits import exit_now
from graphsync.util import frames

_GRACE_SECS = 5
_SESSION_CODE = (
    os.path.join("client", "session.py"),
    os.path.join("training", "session_manager.py"),
    os.path.join("training", "monitored_session.py"),
)


def _session_call() -> FrameType | None:
    """The call into a Session that the main thread is in."""
    frame = frames.current_frames().get(threading.main_thread().ident or 0)
    stack = [entry for entry, _ in traceback.walk_stack(frame)] if frame else []
    return next((f for f in reversed(stack) if f.f_code.co_filename.endswith(_SESSION_CODE)), None)


def end_process_if_stuck(failure: Exception, has_moved_on: Callable[[], bool]) -> None:
    """Ends the process after a failure, unless the script moves on in time.

    Nothing can interrupt a Session that waits for a dead task, and some retry for ever.
    """

    def watch() -> None:
        call, since = None, time.monotonic()
        while call is None or time.monotonic() - since < _GRACE_SECS:
            time.sleep(0.25)
            if has_moved_on():
                return
            previous, call = call, _session_call()
            if call is not previous:
                since = time.monotonic()
        print(
            f"graphsync.PeerFailedError: {failure}\n"
            "TensorFlow is still waiting and cannot be interrupted, so this process ends here.",
            file=sys.stderr,
        )
        exit_now(1)

    threading.Thread(target=watch, name="graphsync-watchdog", daemon=True).start()
