"""A queue that all the tasks of a job share."""

from __future__ import annotations

from typing import Any, Callable

from graphsync.cluster.queues import QUEUE_MADE
from graphsync.compat import Tensor, tf
from graphsync.ps import state_server
from graphsync.runtime import api
from graphsync.runtime.job import Job
from graphsync.util.checks import check_whole


def shared_queue(name: str, dtypes: Any, shapes: Any = None, *, capacity: int = 1024) -> Any:
    """One first-in, first-out queue for the whole job. It closes when the last worker leaves.

    Returns:
        In graph mode a `tf.FIFOQueue`, for a Session on `target()` that is made after this call.
        In eager mode an object whose methods run at once.

    Example:
        gs.init(servers=True)
        queue = gs.shared_queue("ranks", [tf.int32], [[]])
        put, take_all = queue.enqueue([gs.rank()]), queue.dequeue_many(gs.size())
        with gs.Session() as sess:
            sess.run(put)
            if gs.is_chief():
                assert sorted(sess.run(take_all)) == list(range(gs.size()))
    """
    check_whole("capacity", capacity, 1)
    job = api.current()
    job.state_server_target()
    shared_name = state_server.resource_name("queue", name)

    def build() -> tf.FIFOQueue:
        queue = tf.FIFOQueue(capacity, dtypes, shapes, shared_name=shared_name, name=shared_name)
        if job.mailbox is not None:
            node = queue.queue_ref.op.node_def.SerializeToString()
            job.mailbox.send(job.layout.state_server, QUEUE_MADE, node)
        return queue

    if not tf.executing_eagerly():
        job.task_server.runs_sessions = True
        with state_server.on_state_server(job):
            return build()
    key = ("queue", name, repr((dtypes, shapes, capacity)))
    if key not in job.shared:
        job.shared[key] = SharedQueue(job, name, build)
    return job.shared[key]


class SharedQueue:
    """What `shared_queue` returns in eager mode. Its methods are those of `tf.FIFOQueue`."""

    def __init__(self, job: Job, name: str, build: Callable[[], tf.FIFOQueue]) -> None:
        self.name = name
        self._remote = state_server.Remote(job, "queue", name)
        with self._remote.building():
            self._queue = queue = build()
            self._fed = [tf.placeholder(dtype) for dtype in queue.dtypes]
            self._count = tf.placeholder(tf.int32, [])
        self.dtypes, self.shapes = queue.dtypes, queue.shapes
        self._ops: dict[Any, Any] = {}
        self.size()  # TensorFlow compares the tasks' dtypes, shapes and capacities on first use.

    def enqueue(self, vals: Any) -> None:
        self._put("enqueue", vals)

    def enqueue_many(self, vals: Any) -> None:
        self._put("enqueue_many", vals)

    def dequeue(self) -> Any:
        return self._get("dequeue")

    def dequeue_many(self, n: int) -> Any:
        return self._get("dequeue_many", n)

    def dequeue_up_to(self, n: int) -> Any:
        return self._get("dequeue_up_to", n)

    def size(self) -> Tensor:
        return self._get("size")

    def is_closed(self) -> Tensor:
        return self._get("is_closed")

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        self._remote.run(self._op("close", bool(cancel_pending_enqueues)))

    def _op(self, method: str, *arguments: Any) -> Any:
        key = (method, repr(arguments))
        if key not in self._ops:
            with self._remote.building():
                self._ops[key] = getattr(self._queue, method)(*arguments)
        return self._ops[key]

    def _put(self, method: str, vals: Any) -> None:
        # As in TensorFlow, a list holds one value for each component.
        values = list(vals) if isinstance(vals, (list, tuple)) else [vals]
        if len(self._fed) == 1 and len(values) != 1:
            values = [vals]
        if len(values) != len(self._fed):
            raise ValueError(
                f'queue "{self.name}" takes {len(self._fed)} values, not {len(values)}'
            )
        feeds = {
            fed: tf.convert_to_tensor(value, fed.dtype).numpy()
            for fed, value in zip(self._fed, values)
        }
        self._remote.run(self._op(method, self._fed), feeds)

    def _get(self, method: str, count: int | None = None) -> Any:
        fetches = self._op(method) if count is None else self._op(method, self._count)
        values = self._remote.run(fetches, None if count is None else {self._count: count})
        return tf.nest.map_structure(lambda v, t: tf.convert_to_tensor(v, t.dtype), values, fetches)
