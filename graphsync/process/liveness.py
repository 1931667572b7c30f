"""Who has arrived, who has left and who has died, in a job whose tasks have mailboxes.

The task that holds the shared state stays until the end, and is the coordinator. It alone talks to
every task; another talks to it, and to those that it exchanges data with anyway.
"""

from __future__ import annotations

import pickle
import threading
import time
from typing import Any, Callable, Iterable

from graphsync.cluster.layout import Layout, Task
from graphsync.cluster.mailbox import UNREACHABLE, Mailbox
from graphsync.cluster.sockets import hang_up_on, probe
from graphsync.util.deadline import WARN_AFTER_SECS, Deadline
from graphsync.util.errors import PeerFailedError
from graphsync.util.log import logger

_LAST_MESSAGE_SECS = 3
# Workers that wait for a frozen ps time out on each other, so it has to be named before that.
_SHARE_OF_TIMEOUT = 0.85


class LivenessMonitor:
    def __init__(
        self,
        layout: Layout,
        mailbox: Mailbox,
        timeout_secs: float | None,
        on_failure: Callable[[PeerFailedError], None],
    ) -> None:
        self.on_workers_done: list[Callable[[], None]] = []
        self._layout, self._mailbox = layout, mailbox
        self._timeout_secs, self._on_failure = timeout_secs, on_failure
        self._others = [task for task in layout.tasks if task != layout.me]
        self._coordinator = layout.state_server
        self._is_coordinator = layout.me == self._coordinator
        self._watched = self._others if self._is_coordinator else [self._coordinator]
        self._changed = threading.Condition()
        self._gathered: dict[int, dict[Task, Any]] = {}  # By the number of the allgather.
        self._gathers = 0
        self._started: set[Task] = set()
        self._absent: list[Task] = []  # As the coordinator has last told it.
        self._left: set[Task] = set()
        self._lost: set[Task] = set()
        self._failure: PeerFailedError | None = None
        self._has_left = False
        mailbox.on("hello", self._on_hello)
        mailbox.on("gather", self._on_gather)
        mailbox.on("absent", lambda _, body: setattr(self, "_absent", pickle.loads(body)))
        mailbox.on("left", self._on_left)
        mailbox.on("failed", self._on_failed)
        mailbox.on(UNREACHABLE, self._on_unreachable)

    def allgather(self, value: Any) -> list[Any]:
        """Every task's value, workers first. For setting up: it is not quick."""
        self._gathers += 1
        me, arrived = self._layout.me, self._arrived_for(self._gathers)
        arrived[me] = value
        if self._gathers == 1:
            self._tell(self._watched, "hello")
        if not self._is_coordinator:
            self._tell([self._coordinator], "gather", (self._gathers, {me: value}))

        def absent() -> str:
            names = ", ".join(map(self._layout.describe, (self._absent or self._others)[:16]))
            return (
                f"{'' if self._absent else 'some of '}{names} to start. Every task must "
                "be running, and able to reach the others at the addresses that the cluster lists"
            )

        def tick() -> None:
            missing = [task for task in self._others if task not in arrived]
            if self._is_coordinator and deadline.waited > 0.2 and missing != self._absent:
                self._absent = missing
                self._tell(set(arrived) - {me}, "absent", missing)
            deadline.check(absent)

        deadline = Deadline(self._timeout_secs)
        self._wait(lambda: len(arrived) > len(self._others), tick)
        if self._is_coordinator:
            self._tell(self._others, "gather", (self._gathers, arrived))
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
        self._has_left, me = True, self._layout.me
        if failure is not None:
            for task in filter(self._may_listen, self._others):
                self._mailbox.send(task, "failed", str(failure).encode())
            return self.flush(is_urgent=True)
        self.flush()  # Word of our leaving must not overtake what we have sent to others.
        tasks: Iterable[Task] = self._others
        if not self._is_coordinator and self._may_listen(self._coordinator):
            tasks = {self._coordinator, *self._mailbox.contacts} - {me}
        self._tell([me, *filter(self._may_listen, tasks)], "left", {me})
        self.flush()

    def flush(self, is_urgent: bool = False) -> None:
        """Waits for our messages to arrive. Those who have left may still listen, or be gone."""
        deadline = Deadline(self._timeout_secs)
        while True:
            owed = list(filter(self._may_listen, self._mailbox.unsent()))
            needed = [t for t in owed if t not in self._left and not (is_urgent or self._failure)]
            if not owed or (not needed and deadline.waited > _LAST_MESSAGE_SECS):
                return
            deadline.check(f"{', '.join(map(str, needed))} to take our last messages")
            time.sleep(0.005)

    def workers_done(self) -> bool:
        return self._left.issuperset(self._layout.workers)

    def others_have_left(self) -> bool:
        return self._left.issuperset(self._others)

    def wait_for_workers(self, tick: Callable[[], None] = lambda: None) -> None:
        self._wait(self.workers_done, tick)

    def wait_for_everyone(self) -> None:
        self._wait(self.others_have_left, lambda: None)
        self.flush()

    def watch(self, for_deaths: bool) -> None:
        """Watches the other tasks, on a thread of its own.

        A dead task's port refuses connections; a frozen one confirms no message.

        Where there is a launcher, it sees to the deaths.
        """
        period, limit = max(0.5, len(self._watched) / 32), self._timeout_secs or float("inf")
        # Counted in turns, so that a job which is suspended as a whole loses nobody.
        silence = dict.fromkeys(self._watched, 0.0)
        while self._failure is None and not self.others_have_left():
            time.sleep(period)
            for task in self._watched:
                if task in self._left or task not in self._started:
                    continue
                began = time.monotonic()
                answer = probe(self._layout.addresses[task]) if for_deaths else True
                if answer and task in self._layout.ps:
                    answer = task not in self._mailbox.unsent() or None
                    if answer:
                        self._mailbox.send(task, "ping")
                before = silence[task]
                silence[task] = 0 if answer else before + period + min(1, time.monotonic() - began)
                reason = f"it has not answered for {silence[task]:.0f} s"
                if answer is False:
                    self._mailbox.send(self._layout.me, UNREACHABLE, b"it has died", task)
                elif silence[task] > max(2 * period, _SHARE_OF_TIMEOUT * limit):
                    reason += ". If a pause this long is normal, raise init(timeout_secs=...)."
                    self._mailbox.send(self._layout.me, UNREACHABLE, reason.encode(), task)
                elif before <= WARN_AFTER_SECS < silence[task]:
                    logger.warning("graphsync: is %s frozen? %s", task, reason.capitalize())
        while self._failure is not None and not self._has_left and self._layout.ps:
            for task in self._layout.ps:
                if task in self._lost:
                    hang_up_on(self._layout.addresses[task])
            time.sleep(period)

    def _arrived_for(self, number: int) -> dict[Task, Any]:
        """The values that have come for an allgather, in one dict for all threads.

        A defaultdict could give two threads a dict each, if the garbage collector runs meanwhile.
        """
        with self._changed:
            return self._gathered.setdefault(number, {})

    def _tell(self, tasks: Iterable[Task], kind: str, value: Any = None) -> None:
        body = pickle.dumps(value, 4)
        for task in tasks:
            self._mailbox.send(task, kind, body)

    def _may_listen(self, task: Task) -> bool:
        return task not in self._lost and probe(self._layout.addresses[task]) is not False

    def _wait(self, ready: Callable[[], bool], tick: Callable[[], None]) -> None:
        with self._changed:
            while not ready():
                if self._failure is not None:
                    raise self._failure.again()
                tick()
                self._changed.wait(0.25)

    def _on_hello(self, task: Task, _: bytes) -> None:
        if task in self._arrived_for(2):
            self._on_unreachable(task, b"it has been restarted, and has lost its state")
        self._started.add(task)

    def _on_gather(self, _: Task, body: bytes) -> None:
        number, values = pickle.loads(body)
        with self._changed:
            for task, value in values.items():
                self._arrived_for(number).setdefault(task, value)
            self._changed.notify_all()

    def _on_left(self, _: Task, body: bytes) -> None:
        with self._changed:
            were_done = self.workers_done()
            self._left |= pickle.loads(body)
            staying = [task for task in self._others if task not in self._left]
            if self.workers_done() and not were_done:
                for callback in self.on_workers_done:
                    callback()
                if self._is_coordinator:
                    self._tell(self._others, "left", self._left)
            elif self._is_coordinator and len(staying) == 1:
                self._tell(staying, "left", self._left)
            self._changed.notify_all()

    def _on_unreachable(self, task: Task, reason: bytes) -> None:
        if task not in self._left and task not in self._lost:
            self._lost.add(task)
            message = f"lost {self._layout.describe(task)}: ".encode() + reason
            if self._is_coordinator:
                self.tell_others("failed", message)
                self.flush(is_urgent=True)
            self._on_failed(task, message)

    def _on_failed(self, _: Task, message: bytes) -> None:
        self.fail(PeerFailedError(message.decode(errors="replace")))
