"""Counts the tasks that end well. Open MPI 5 may exit with 0 when it has lost a host's agent."""

from __future__ import annotations

import os
import re
import threading

from graphsync.cli.task import MARK

_WHOLE_MARK = re.compile(re.escape(MARK) + rb"(started|succeeded) (\d+)\n")
_CUT_MARK = re.compile(re.escape(MARK[:1]) + rb"[\w: ]{0,40}\Z")
_LAST_WORDS_SECS = 5  # What mpirun has started may outlive it, and hold the pipe.


class TaskCount:
    """Counts the tasks' marks in mpirun's standard error, and passes the rest on.

    Give mpirun `pipe` as its standard error.
    """

    def __init__(self) -> None:
        self._ranks: dict[bytes, set[bytes]] = {b"started": set(), b"succeeded": set()}
        self._source, self.pipe = os.pipe()
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def __enter__(self) -> TaskCount:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.pipe)
        self._thread.join(_LAST_WORDS_SECS)

    @property
    def lost(self) -> int:
        """How many have started, and have not succeeded."""
        return len(self._ranks[b"started"] - self._ranks[b"succeeded"])

    def _copy(self) -> None:
        held = b""
        with open(self._source, "rb", 0) as source, open(2, "wb", closefd=False) as out:
            for data in iter(lambda: source.read(1 << 16), b""):
                for event, rank in _WHOLE_MARK.findall(held + data):
                    self._ranks[event].add(rank)
                text = _WHOLE_MARK.sub(b"", held + data)
                cut = _CUT_MARK.search(text)
                held = cut[0] if cut else b""
                out.write(text[: len(text) - len(held)])
                out.flush()
            out.write(held)
