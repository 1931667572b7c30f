"""Messages between tasks, through a queue on each task's TensorFlow server."""

from __future__ import annotations

import functools
import hashlib
import queue
import socket
import struct
import threading
import time
from typing import Any, Callable

from graphsync.cluster import server
from graphsync.cluster.layout import Layout, Task, split_address
from graphsync.util import threads
from graphsync.util.log import logger
from graphsync.util.tf_compat import tf

Handler = Callable[[Task, bytes], None]

# Sent to ourselves, so that it is handled after whatever that task sent before it vanished.
UNREACHABLE = "unreachable"
HANDSHAKE = "handshake"  # A task that is joining a job reads this at once.
_CLOSE = "close"
_UNREAD_SECS = 10
_NOT_OURS = (
    "it runs a TensorFlow server, but has not called graphsync.init(), as SageMaker's own ps does "
    "not. Every task must run the script and call init(); or leave the ps out of the cluster."
)


def probe(address: str) -> bool | None:
    """Whether a server listens there; None if the host does not answer."""
    try:
        with socket.create_connection(split_address(address), timeout=1) as connection:
            # A reset leaves no TIME_WAIT entry behind.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            # Probing a free port of this host can connect a socket to itself.
            return bool(connection.getsockname() != connection.getpeername())
    except ConnectionRefusedError:
        return False
    except OSError:
        return None


class Mailbox:
    """Delivers each sender's messages in order, to handlers that run on one thread."""

    def __init__(self, layout: Layout, target: str, on_failure: threads.OnFailure) -> None:
        self._layout, self._on_failure = layout, on_failure
        self._target = target
        self._stamp = hashlib.sha256(
            repr([(task, layout.addresses[task]) for task in layout.tasks]).encode()
        ).hexdigest()[:16]
        self._handlers: dict[str, Handler] = {}
        self._outboxes: dict[Task, queue.Queue[Any]] = {}
        self._senders: set[Task] = set()
        self._lock = threading.Lock()
        self._graph = tf.Graph()
        with self._graph.as_default(), tf.container("graphsync"), tf.device("/device:CPU:0"):
            inbox = tf.FIFOQueue(-1, [tf.string, tf.string], shared_name="mailbox")
            self._message = (tf.placeholder(tf.string, []), tf.placeholder(tf.string, []))
            self._enqueue = inbox.enqueue(self._message)
            self._dequeue = inbox.dequeue()
            self._unread = inbox.size()
        self._graph.finalize()

    def on(self, kind: str, handler: Handler) -> None:
        self._handlers[kind] = handler

    def open(self) -> None:
        self._reader = threads.start("inbox", self._read, self._on_failure)

    def send(self, task: Task, kind: str, body: bytes = b"", sender: Task | None = None) -> None:
        """Returns at once. A task that has not started yet gets the message when it has."""
        with self._lock:
            if task not in self._outboxes:
                self._outboxes[task] = queue.Queue()
                threads.start("outbox", lambda: self._write(task), self._on_failure)
        header = f"{self._stamp} {kind} {sender or self._layout.me}"
        self._outboxes[task].put((header, body))

    @property
    def contacts(self) -> set[Task]:
        """The tasks that this one has written to, or heard from."""
        return {*list(self._outboxes), *list(self._senders)}

    def unsent(self) -> list[Task]:
        return [task for task, outbox in list(self._outboxes.items()) if outbox.unfinished_tasks]

    def close(self) -> None:
        """A thread that came back from TensorFlow while Python shuts down would crash it."""
        self.send(self._layout.me, _CLOSE)
        self._reader.join(5)

    def _write(self, task: Task) -> None:
        layout = self._layout
        began = time.monotonic()
        # gRPC backs off for seconds after a refused connection; probing is quicker.
        while task != layout.me and not probe(layout.addresses[task]):
            time.sleep(min(0.1, 0.01 + (time.monotonic() - began) / 50))
        target = self._target if task == layout.me else None
        session = server.open_session(layout, task, self._graph, target)
        outbox = self._outboxes[task]
        while True:
            message = outbox.get()
            try:
                session.run(self._enqueue, dict(zip(self._message, message)))
                if message[0].split()[1] == HANDSHAKE and not self._is_read(session):
                    self.send(layout.me, UNREACHABLE, _NOT_OURS.encode(), sender=task)
            except tf.errors.OpError as error:
                if task != layout.me:
                    self.send(layout.me, UNREACHABLE, error.message[:300].encode(), sender=task)
            outbox.task_done()

    def _is_read(self, session: Any) -> bool:
        deadline = time.monotonic() + _UNREAD_SECS
        while session.run(self._unread):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def _read(self) -> None:
        session = server.open_session(self._layout, self._layout.me, self._graph, self._target)
        while True:
            header, body = session.run(self._dequeue)
            stamp, kind, job, number = header.decode().split()
            if stamp != self._stamp:
                logger.warning(
                    "graphsync: %s ignores a %s %s that describes the cluster differently. "
                    "All tasks of a job must list the same addresses, in the same order.",
                    *(self._layout.me, job, number),
                )
            elif kind == _CLOSE:
                return
            elif kind in self._handlers:
                self._senders.add(Task(job, int(number)))
                handle = functools.partial(self._handlers[kind], Task(job, int(number)), body)
                threads.guarded(f'handler of "{kind}" messages', handle, self._on_failure)
