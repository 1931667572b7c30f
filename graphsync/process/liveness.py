"""Who has arrived, who has left and who has died, in a job that has TensorFlow servers."""

from __future__ import annotations

import collections
import pickle
import threading
import time
from typing import Any, Callable

from graphsync.cluster.layout import Layout, Task
from graphsync.cluster.mailbox import HANDSHAKE, UNREACHABLE, Mailbox, probe
from graphsync.util.deadline import Deadline
from graphsync.util.errors import PeerFailedError

_LAST_MESSAGE_SECS = 3


class LivenessMonitor:
    def __init__(
        self,
        layout: Layout,
        mailbox: Mailbox,
        timeout_secs: float | None,
        on_failure: Callable[[PeerFailedError], None],
    ) -> None:
        self.on_workers_done: list[Callable[[], None]] = []
        self._layout = layout
        self._mailbox = mailbox
        self._timeout_secs = timeout_secs
        self._on_failure = on_failure
        self._others = [task for task in layout.tasks if task != layout.me]
        self._changed = threading.Condition()
        self._gathered: dict[int, dict[Task, Any]] = collections.defaultdict(dict)
        self._gathers = 0
        self._left: set[Task] = set()
        self._lost: set[Task] = set()
        self._failure: PeerFailedError | None = None
        self._has_left = False
        mailbox.on(HANDSHAKE, self._on_gather)
        mailbox.on("gather", self._on_gather)
        mailbox.on("left", self._on_left)
        mailbox.on("failed", self._on_failed)
        mailbox.on(UNREACHABLE, self._on_unreachable)

    def allgather(self, value: Any) -> list[Any]:
        """Every task's value, workers first. For setting up: it is not quick."""
        self._gathers += 1
        arrived = self._gathered[self._gathers]
        arrived[self._layout.me] = value
        self.tell_others(
            HANDSHAKE if self._gathers == 1 else "gather", pickle.dumps((self._gathers, value), 4)
        )

        def absent() -> str:
            names = [self._layout.describe(task) for task in self._others if task not in arrived]
            return (
                f"{', '.join(names)} to start. Every task must be running, and able to reach "
                "the others; one that connects from another address needs init(allow_hosts=...)"
            )

        deadline = Deadline(self._timeout_secs)
        self._wait(lambda: len(arrived) > len(self._others), lambda: deadline.check(absent))
        return [arrived[task] for task in self._layout.tasks]

    def tell_others(self, kind: str, body: bytes = b"") -> None:
        for task in self._others:
            self._mailbox.send(task, kind, body)

    def fail(self, error: PeerFailedError) -> None:
        if self._failure is None:
            self._on_failure(error)
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def leave(self, failure: Exception | None = None) -> None:
        if self._has_left:
            return
        self._has_left = True
        if failure is None:
            self._mailbox.send(self._layout.me, "left")
        # Those who have left may still be waiting for us, or may be gone.
        listening = [task for task in self._others if self._may_listen(task)]
        for task in listening:
            self._mailbox.send(task, "failed" if failure else "left", str(failure or "").encode())
        deadline = Deadline(self._timeout_secs)
        while True:
            owed = [t for t in self._mailbox.unsent() if t in listening and self._may_listen(t)]
            needed = [t for t in owed if t not in self._left and not (failure or self._failure)]
            if not owed or (not needed and deadline.waited > _LAST_MESSAGE_SECS):
                return
            deadline.check(f"{', '.join(map(str, needed))} to take our last messages".__str__)
            time.sleep(0.005)

    def workers_done(self) -> bool:
        return self._left.issuperset(self._layout.workers)

    def others_have_left(self) -> bool:
        return self._left.issuperset(self._others)

    def wait_for_workers(self, tick: Callable[[], None] = lambda: None) -> None:
        self._wait(self.workers_done, tick)

    def wait_for_everyone(self) -> None:
        self._wait(self.others_have_left, lambda: None)

    def _may_listen(self, task: Task) -> bool:
        return task not in self._lost and probe(self._layout.addresses[task]) is not False

    def _wait(self, ready: Callable[[], bool], tick: Callable[[], None]) -> None:
        with self._changed:
            while not ready():
                if self._failure is not None:
                    raise self._failure.again()
                tick()
                self._changed.wait(0.25)

    def watch_for_deaths(self) -> None:
        """For a thread, in jobs with no launcher to do it. A dead task's port refuses connections."""
        last_seen = dict.fromkeys(self._others, time.monotonic())
        while self._failure is None and not self.others_have_left():
            time.sleep(max(0.5, len(self._others) / 32))
            for task in self._others:
                if task in self._left or task not in self._gathered[1]:
                    last_seen[task] = time.monotonic()
                    continue
                answer = probe(self._layout.addresses[task])
                silence = time.monotonic() - last_seen[task]
                if answer:
                    last_seen[task] = time.monotonic()
                elif answer is False:
                    self._mailbox.send(self._layout.me, UNREACHABLE, b"it has died", task)
                elif self._timeout_secs is not None and silence > self._timeout_secs:
                    reason = f"its host has not answered for {silence:.0f} s"
                    self._mailbox.send(self._layout.me, UNREACHABLE, reason.encode(), task)

    def _on_gather(self, task: Task, body: bytes) -> None:
        number, value = pickle.loads(body)
        if number == 1 and task in self._gathered[2]:
            self._on_unreachable(task, b"it has been restarted, and has lost its state")
        with self._changed:
            self._gathered[number].setdefault(task, value)
            self._changed.notify_all()

    def _on_left(self, task: Task, _: bytes) -> None:
        with self._changed:
            self._left.add(task)
            if task in self._layout.workers and self.workers_done():
                for callback in self.on_workers_done:
                    callback()
            self._changed.notify_all()

    def _on_unreachable(self, task: Task, reason: bytes) -> None:
        if task not in self._left:
            self._lost.add(task)
            self._on_failed(task, f"lost {self._layout.describe(task)}: ".encode() + reason)

    def _on_failed(self, _: Task, message: bytes) -> None:
        self.fail(PeerFailedError(message.decode(errors="replace")))
