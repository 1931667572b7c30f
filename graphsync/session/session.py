"""A Session that knows its task."""

from __future__ import annotations

from typing import Any

from graphsync import compat
from graphsync.cluster.server import keep_for_ever
from graphsync.compat import Graph, tf
from graphsync.ops.lowering import failures
from graphsync.ps import graphs, placement
from graphsync.runtime import api


class Session(compat.Session):
    """A `tf.Session` with this task's target, device filters and share of the threads.

    Its `run` raises graphsync's own errors, which are TensorFlow's errors too.

    Example:
        with gs.Session() as sess:
            assert sess.run(gs.allreduce(tf.constant(1), "sum")) == gs.size()
    """

    def __init__(self, config: tf.ConfigProto | None = None, graph: Graph | None = None) -> None:
        self._job = api.current()
        if graph is None and tf.executing_eagerly():
            raise RuntimeError(
                "a Session needs a graph: call tf.compat.v1.disable_v2_behavior() first, "
                "or build under `with tf.Graph().as_default():`"
            )
        graph = graph or tf.get_default_graph()
        config = self._job.session_config(config, graph)
        if self._job.task_server.runs_sessions:
            placement.keep_local_ops_here(self._job.layout.me, graph)
            graphs.watch(self._job, graph)
        super().__init__(self._job.session_target(), graph, config)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self._job.task_server.runs_sessions:
            self._job.check()  # On a dead ps, TensorFlow might wait for ever.
        try:
            return super().run(*args, **kwargs)
        except tf.errors.OpError as error:
            cause = failures.explain(self._job, error)
            if cause is None:
                raise
        raise cause

    def close(self) -> None:
        job = vars(self).get("_job")  # The constructor may have raised.
        if job is not None and job.failure is not None and job.task_server.runs_sessions:
            keep_for_ever(self)
        else:
            super().close()
