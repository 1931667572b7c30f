"""Private graphs that work on the server which keeps the job's shared state."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterator, Sequence

from graphsync import compat
from graphsync.cluster import server
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops.lowering import failures
from graphsync.runtime.job import Job
from graphsync.util.errors import MismatchError


def resource_name(kind: str, name: str) -> str:
    """A name that is valid for an op, and different for different names."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not name:
        raise ValueError("name must not be empty: it is how the tasks find the same object")
    return f"graphsync_{kind}/" + re.sub(r"[^A-Za-z0-9_]", lambda m: f".{ord(m.group()):x}.", name)


@contextlib.contextmanager
def on_state_server(job: Job) -> Iterator[None]:
    """Builds ops on the state server, free of the scopes that change a resource's identity."""
    graph = tf.get_default_graph()
    with graph.control_dependencies(None), graph.name_scope(None), graph.container(""):
        with compat.placed_on(job.layout.state_server.device + "/device:CPU:0"):
            yield


def handle(
    shared_name: str, dtype: tf.DType, shape: tf.TensorShape | Sequence[int] | None
) -> Tensor:
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=shared_name)


class Remote:
    """One shared object, seen through a graph and a Session of its own."""

    def __init__(self, job: Job, kind: str, name: str) -> None:
        self.shared_name = resource_name(kind, name)
        self._label = f'{kind} "{name}"'
        self._job = job
        self._graph = tf.Graph()
        layout = self._job.layout
        self._session = server.open_session(
            layout, layout.state_server, self._graph, self._job.state_server_target()
        )

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with self._graph.as_default(), on_state_server(self._job):
            yield

    def locked(self, build: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """Builds ops that no other task's locked ops on this object can overlap with."""
        mutex = tf.raw_ops.MutexV2(shared_name=self.shared_name + "/lock")
        lock = tf.raw_ops.MutexLock(mutex=mutex)
        with tf.control_dependencies([lock]):
            results = build()
        with tf.control_dependencies(results):
            release = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([release]):
            return [tf.identity(result) for result in results]

    def claim(self, description: str, create: Callable[[], Operation]) -> None:
        """The first task to come creates the object. The others must describe it alike."""
        with self.building():
            record = handle(self.shared_name + "/description", tf.string, [])

            def first() -> Tensor:
                with tf.control_dependencies([create()]):
                    write = tf.raw_ops.AssignVariableOp(resource=record, value=description)
                with tf.control_dependencies([write]):
                    return later()

            def later() -> Tensor:
                return tf.raw_ops.ReadVariableOp(resource=record, dtype=tf.string)

            (found,) = self.locked(
                lambda: [tf.cond(tf.raw_ops.VarIsInitializedOp(resource=record), later, first)]
            )
        existing = self.run(found).decode()
        if existing != description:
            raise SharedStateError(
                f"shared {self._label} exists as {existing}, but this task asks for "
                f"{description}. Make them agree, or use another name."
            )

    def run(self, fetches: Any, feeds: Any = None) -> Any:
        self._job.check()
        try:
            return self._session.run(fetches, feeds)
        except tf.errors.OpError as error:
            raise failures.explain(self._job, error) or error from None


class SharedStateError(MismatchError, ValueError):
    """Tasks disagree on a shared object: a mismatch, and a wrong argument."""
