"""Brings the workers' timelines to the chief. They leave at different times, on any host."""

from __future__ import annotations

import pickle
from typing import Any

from graphsync.cluster.layout import Layout, Task
from graphsync.cluster.mailbox import Mailbox
from graphsync.engine import timeline
from graphsync.engine.engine import Engine
from graphsync.engine.request import ShareObject


class Tracing:
    """Collects the timeline, by the mailbox as each worker leaves, or else by MPI once all have."""

    def __init__(
        self, path: str, layout: Layout, engine: Engine | None, mailbox: Mailbox | None
    ) -> None:
        self._path, self._layout, self._mailbox = path, layout, mailbox
        self._recorder = timeline.Recorder(engine.transport.native_path if engine else None)
        self._engine = engine
        self._parts: dict[Task, Any] = {}
        if engine is not None:
            engine.recorder = self._recorder
        if mailbox is not None:
            mailbox.on("timeline", self._receive)

    def hand_in(self) -> None:
        layout = self._layout
        if self._mailbox is not None and layout.rank is not None:
            self._mailbox.send(
                layout.workers[0], "timeline", pickle.dumps(self._recorder.events(), 4)
            )

    def _receive(self, worker: Task, body: bytes) -> None:
        self._parts[worker] = pickle.loads(body)
        if len(self._parts) == len(self._layout.workers):
            timeline.write(self._path, [self._parts[task] for task in self._layout.workers])

    def gather(self, allgather: ShareObject) -> None:
        """Collects the workers' events at the end of the job. All its tasks call it."""
        if self._mailbox is None:
            self.stop(allgather)

    def stop(self, allgather: ShareObject) -> None:
        events = self._recorder.events()
        if self._engine is not None:
            self._engine.recorder = None
            self._recorder.close()
        parts = allgather(events)
        if self._layout.rank == 0:
            timeline.write(self._path, parts)
