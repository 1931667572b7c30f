"""Session."""

from __future__ import annotations

from typing import Any

from graphsync.cluster.server import keep_for_ever
from graphsync.ops.lowering import failures
from graphsync.ps import placement
from graphsync.runtime import api
from graphsync.util.tf_compat import Graph, tf


class Session(tf.Session):
    """A `tf.Session` with this task's target, device filters and share of the threads.

    Its `run` raises graphsync's own errors, which are TensorFlow's errors too.
    """

    _session = None  # TensorFlow's destructor reads it, even if our constructor has raised.

    def __init__(self, config: tf.ConfigProto | None = None, graph: Graph | None = None) -> None:
        self._job = api.current()
        if graph is None and tf.executing_eagerly():
            raise RuntimeError(
                "a Session needs a graph: call tf.compat.v1.disable_v2_behavior() first, "
                "or build under `with tf.Graph().as_default():`"
            )
        config = api.config_for(config, graph or tf.get_default_graph())
        if self._job.spans_tasks:
            placement.keep_local_ops_here(graph or tf.get_default_graph())
        super().__init__(api.target(), graph, config)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self._job.spans_tasks:
            self._job.check()  # On a dead ps, TensorFlow might wait for ever.
        try:
            return super().run(*args, **kwargs)
        except tf.errors.OpError as error:
            cause = failures.explain(error)
            if cause is None:
                raise
        raise cause

    def close(self) -> None:
        if not hasattr(self, "_closed"):
            return  # The constructor raised.
        if self._job.failure is not None and self._job.spans_tasks:
            keep_for_ever(self)
        else:
            super().close()
