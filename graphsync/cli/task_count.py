"""Counts the tasks that end well. Open MPI 5 may exit with 0 when it has lost a host's agent."""

from __future__ import annotations

import os
import threading

from graphsync.cli.task import STARTED, SUCCEEDED

_LAST_WORDS_SECS = 5  # What mpirun has started may outlive it, and hold the pipe.


class TaskCount:
    """Give mpirun the `pipe` as its standard error. All but the tasks' marks is passed on."""

    def __init__(self) -> None:
        self.lost = 0  # Those that have started, and have not succeeded.
        self._source, self.pipe = os.pipe()
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def __enter__(self) -> TaskCount:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.pipe)
        self._thread.join(_LAST_WORDS_SECS)

    def _copy(self) -> None:
        held = b""
        with open(self._source, "rb", 0) as source, open(2, "wb", closefd=False) as out:
            for data in iter(lambda: source.read(1 << 16), b""):
                text = held + data
                self.lost += text.count(STARTED) - text.count(SUCCEEDED)
                text = text.replace(STARTED, b"").replace(SUCCEEDED, b"")
                _, first, rest = text.rpartition(STARTED[:1])
                is_cut = first and any(m.startswith(first + rest) for m in (STARTED, SUCCEEDED))
                held = first + rest if is_cut else b""
                out.write(text[: len(text) - len(held)])
                out.flush()
            out.write(held)
