"""Messages between tasks, over connections on which both ends have proved who they are."""

from __future__ import annotations

import contextlib
import functools
import json
import queue
import socket
import struct
import threading
import time
from typing import Any, Callable, Sequence

from graphsync.cluster import handshake, sockets
from graphsync.cluster.keys import Key
from graphsync.cluster.layout import Layout, Task
from graphsync.util import threads
from graphsync.util.log import logger

Handler = Callable[[Task, bytes], None]

# Sent to ourselves, so that it is handled after whatever that task sent before it vanished.
UNREACHABLE = "unreachable"
_CLOSE, _IS_YOURS, _STREAM = "close", "is this connection yours", "stream"
_HEADER = struct.Struct("!HQ")  # The lengths of the kind and of the body. A byte comes back.
_YES, _NO = b"y", b"n"
_ANSWER_SECS = 5
_HUNG_UP_SECS = 10


def _write(connection: socket.socket, kind: str, body: bytes) -> None:
    name = kind.encode()
    header = _HEADER.pack(len(name), len(body)) + name
    if len(body) < 1 << 16:
        connection.sendall(header + body)
    else:  # It is not worth a copy.
        connection.sendall(header)
        connection.sendall(body)


class Mailbox:
    """Delivers each sender's messages in order, to handlers that run on one thread."""

    def __init__(self, layout: Layout, key: Key, on_failure: threads.OnFailure) -> None:
        self._layout, self._on_failure = layout, on_failure
        self._handshake = handshake.Handshake(layout, key)
        self._handlers: dict[str, Handler] = {}
        self._inbox: queue.SimpleQueue[tuple[Task, str, bytes]] = queue.SimpleQueue()
        self._outboxes: dict[Task, queue.Queue[Any]] = {}
        self._senders: set[Task] = set()
        self._streams: dict[Task, queue.Queue[socket.socket]] = {
            task: queue.Queue() for task in layout.workers
        }
        self._lock = threading.Lock()

    def on(self, kind: str, handler: Handler) -> None:
        self._handlers[kind] = handler

    def open(self) -> None:
        self._reader = threads.start("inbox", self._deliver, self._on_failure)

    def send(self, task: Task, kind: str, body: bytes = b"", sender: Task | None = None) -> None:
        """Returns at once. A task that has not started yet gets the message when it has."""
        if task == self._layout.me:
            return self._inbox.put((sender or task, kind, body))
        with self._lock:
            if task not in self._outboxes:
                self._outboxes[task] = queue.Queue()
                threads.start("outbox", lambda: self._empty_outbox(task), self._on_failure)
        self._outboxes[task].put((kind, body))

    @property
    def contacts(self) -> set[Task]:
        """The tasks that this one has written to, or heard from."""
        return {*list(self._outboxes), *list(self._senders)}

    def unsent(self) -> list[Task]:
        """The tasks that have not yet confirmed all messages."""
        return [task for task, outbox in list(self._outboxes.items()) if outbox.unfinished_tasks]

    def close(self) -> None:
        """A handler that came back from TensorFlow while Python shuts down would crash it."""
        self.send(self._layout.me, _CLOSE)
        self._reader.join(5)

    def open_streams(self, tasks: Sequence[Task], tick: Callable[[], None]) -> list[Any]:
        """A bare connection to each, and None for this one. Any two make theirs in one order."""
        me, streams = tasks.index(self._layout.me), {}

        def call_earlier_ones() -> None:
            for task in tasks[:me]:
                connection = self._connect(task)
                _write(connection, _STREAM, b"")
                sockets.receive(connection, 1)  # Or its next one could overtake this.
                self._streams[task].put(connection)

        threads.start("streams", call_earlier_ones, self._on_failure)
        for task in tasks:
            while task != self._layout.me and task not in streams:
                with contextlib.suppress(queue.Empty):
                    streams[task] = self._streams[task].get(timeout=0.1)
                tick()
        return list(map(streams.get, tasks))

    def ask_whose(self, task: Task, source: sockets.End, destination: sockets.End) -> bool | None:
        """Whether that task's user has made the connection on its host. None for no answer."""
        with contextlib.suppress(OSError, handshake.Stranger):
            with sockets.connect(self._layout.addresses[task], _ANSWER_SECS) as connection:
                self._handshake.call(connection, task)
                _write(connection, _IS_YOURS, json.dumps([source, destination]).encode())
                return sockets.receive(connection, 1) == _YES
        return None

    def serve(self, connection: socket.socket, on_proven: Callable[[], None]) -> None:
        """Reads the messages on a connection that the listener has accepted."""
        try:
            sender = self._handshake.answer(connection)
        except handshake.Stranger:
            return  # A task that is set up wrongly finds out by its own check.
        on_proven()
        while True:
            lengths = _HEADER.unpack(sockets.receive(connection, _HEADER.size))
            kind = sockets.receive(connection, lengths[0]).decode()
            body, answer = sockets.receive(connection, lengths[1]), _YES
            if kind == _STREAM:
                with self._lock:
                    connection.sendall(answer)
                    return self._streams[sender].put(sockets.not_for_children(connection.dup()))
            if kind == _IS_YOURS:
                answer = _YES if sockets.is_this_users(*json.loads(body)) else _NO
            else:
                self._inbox.put((sender, kind, body))
            connection.sendall(answer)

    def _connect(self, task: Task) -> socket.socket:
        began, hung_up_at, has_warned = time.monotonic(), None, False
        while True:
            connection = None
            try:
                connection = sockets.connect(self._layout.addresses[task], 1)
                connection.settimeout(None)
                self._handshake.call(connection, task)
                return connection
            except handshake.OtherCluster as error:
                if not has_warned:
                    described, has_warned = self._layout.describe(task), True
                    logger.warning("graphsync: still waiting for %s, as %s", described, error)
            except handshake.Stranger:
                time.sleep(1)  # So that the other end can call too, and learn the same.
                raise
            except OSError:  # It has not started; or its listener is flooded, and has hung up.
                hung_up_at = connection and (hung_up_at or time.monotonic())
                if hung_up_at and time.monotonic() - hung_up_at > _HUNG_UP_SECS:
                    raise handshake.Stranger(handshake.NOT_OURS) from None
            if connection is not None:
                connection.close()
            time.sleep(min(0.1, 0.01 + (time.monotonic() - began) / 50))

    def _empty_outbox(self, task: Task) -> None:
        outbox, count = self._outboxes[task], 0
        try:
            with self._connect(task) as connection:
                while True:
                    while not count or (count < 256 and not outbox.empty()):
                        count += 1
                        _write(connection, *outbox.get())
                    sockets.receive(connection, count)
                    while count:
                        count -= 1
                        outbox.task_done()
        except (OSError, handshake.Stranger) as error:
            is_dead = isinstance(error, ConnectionError)
            reason = "it has died" if is_dead else str(error)
            self.send(self._layout.me, UNREACHABLE, reason.encode(), sender=task)
        for _ in range(count):
            outbox.task_done()
        while True:
            outbox.get()
            outbox.task_done()

    def _deliver(self) -> None:
        while True:
            sender, kind, body = self._inbox.get()
            if kind == _CLOSE:
                return
            if kind in self._handlers:
                self._senders.add(sender)
                handle = functools.partial(self._handlers[kind], sender, body)
                threads.guarded(f'handler of "{kind}" messages', handle, self._on_failure)
