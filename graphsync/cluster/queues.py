"""Closes the shared queues when the last worker has left, so that their readers end."""

from __future__ import annotations

from typing import Callable

from graphsync.cluster import server
from graphsync.cluster.layout import Layout, Task
from graphsync.cluster.mailbox import Mailbox
from graphsync.compat import tf

# Its body is the queue's NodeDef: a shared queue can be opened only with the same attributes.
QUEUE_MADE = "queue"


class QueueCloser:
    """Runs on the mailbox's thread, in the task that keeps the shared state."""

    def __init__(self, layout: Layout, mailbox: Mailbox, target: Callable[[], str]) -> None:
        self._open_session: Callable[..., tf.Session] = lambda graph: server.open_session(
            layout, layout.me, graph, target()
        )
        self._queues: dict[str, tf.NodeDef] = {}
        self._closing = False
        mailbox.on(QUEUE_MADE, self._remember)

    def close_all(self) -> None:
        self._closing = True
        while self._queues:
            name, node = self._queues.popitem()
            with tf.Graph().as_default() as graph:
                (handle,) = tf.import_graph_def(tf.GraphDef(node=[node]), None, [name + ":0"], "")
                close = tf.raw_ops.QueueCloseV2(handle=handle, cancel_pending_enqueues=True)
            self._open_session(graph).run(close)

    def _remember(self, _: Task, body: bytes) -> None:
        node = tf.NodeDef.FromString(body)
        self._queues.setdefault(node.name, node)
        if self._closing:
            self.close_all()
