"""The last resort when a job has failed and no launcher is there to end it."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback

from graphsync.cluster.exits import exit_now

_GRACE_SECS = 5
_SESSION_CODE = tuple(
    os.path.join("python", *parts)
    for parts in (("client", "session.py"), ("training", "session_manager.py"))
)


def _main_thread_is_in_session() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(frame) if frame is not None else ()
    return any(entry.f_code.co_filename.endswith(_SESSION_CODE) for entry, _ in stack)


def end_process_if_stuck(failure: Exception) -> None:
    """Nothing can interrupt a Session that waits for a dead task, and some retry for ever."""

    def watch() -> None:
        last_free = time.monotonic()
        while time.monotonic() - last_free < _GRACE_SECS:
            time.sleep(0.25)
            if not _main_thread_is_in_session():
                last_free = time.monotonic()
        print(
            f"graphsync.PeerFailedError: {failure}\n"
            "TensorFlow is still waiting and cannot be interrupted, so this process ends here.",
            file=sys.stderr,
        )
        exit_now(1)

    threading.Thread(target=watch, name="graphsync-watchdog", daemon=True).start()
