"""A variable that all the tasks of a job share."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine import reports
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ps import state_server
from graphsync.runtime import api
from graphsync.runtime.job import Job


def shared_variable(name: str, initial_value: Any) -> Any:
    """One variable for the whole job, seen by every task that names it.

    The first call anywhere gives it `initial_value`. It is in no collection, so initialisers,
    Savers and broadcasts skip it. `assign_add` loses no update.

    Returns:
        In graph mode a resource variable, for a Session on `target()` that is made after this
        call. In eager mode an object whose methods run at once.

    Example:
        gs.init(servers=True)
        episodes = gs.shared_variable("episodes", 0)
        count = episodes.assign_add(1)
        with gs.Session() as sess:
            sess.run(count)
            gs.barrier()
            assert sess.run(episodes) == gs.size()
    """
    job = api.current()
    value = _evaluate(job, initial_value)
    dtype = tf.as_dtype(value.dtype)
    description = reports.describe(dtype.name, value.shape)
    key = ("variable", name, description)
    if key not in job.shared:
        job.shared[key] = SharedVariable(job, name, value, description)
    proxy = job.shared[key]
    if tf.executing_eagerly():
        return proxy
    job.task_server.runs_sessions = True
    built = state_of().shared_variables
    if key not in built:
        with tf.init_scope(), state_server.on_state_server(job):
            # The slash makes the name exact, and the name is what the server knows it by.
            built[key] = compat.ResourceVariable(
                value,
                trainable=False,
                collections=[],
                name=state_server.resource_name("variable", name) + "/",
            )
    return built[key]


def _evaluate(job: Job, value: Any) -> np.ndarray:
    if callable(value):
        value = value()
    if compat.is_graph_value(value):
        # In a copy without devices, as the original may be placed on tasks of the cluster.
        nodes = tf.graph_util.extract_sub_graph(value.graph.as_graph_def(), [value.op.name])
        for node in nodes.node:
            node.device = ""
        with tf.Graph().as_default(), tf.Session(
            config=job.task_server.configure(tf.ConfigProto())
        ) as sess:
            (value,) = sess.run(tf.import_graph_def(nodes, return_elements=[value.name]))
    elif hasattr(value, "numpy"):
        value = value.numpy()
    return tf.make_ndarray(tf.make_tensor_proto(value))


class SharedVariable:
    """What `shared_variable` returns in eager mode."""

    def __init__(self, job: Job, name: str, value: np.ndarray, description: str) -> None:
        self.name = name
        self.dtype, self.shape = tf.as_dtype(value.dtype), tf.TensorShape(value.shape)
        self._remote = remote = state_server.Remote(job, "variable", name)
        with remote.building():
            self._handle = state_server.handle(remote.shared_name, self.dtype, self.shape)
            self._fed = tf.placeholder(self.dtype, self.shape)
        remote.claim(
            description, lambda: tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)
        )
        self._ops: dict[str | None, Tensor] = {}

    def read_value(self) -> Tensor:
        return self._run(None)

    value = read_value

    def numpy(self) -> np.ndarray:
        return self.read_value().numpy()

    def assign(self, value: Any) -> Tensor:
        return self._run("AssignVariableOp", value)

    def assign_add(self, delta: Any) -> Tensor:
        return self._run("AssignAddVariableOp", delta)

    def assign_sub(self, delta: Any) -> Tensor:
        return self._run("AssignSubVariableOp", delta)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def _run(self, update: str | None, value: Any = None) -> Tensor:
        """Applies the update, if any, and returns the value that it left."""

        def build() -> list[Tensor]:
            updates = (
                [getattr(tf.raw_ops, update)(resource=self._handle, value=self._fed)]
                if update
                else []
            )
            with tf.control_dependencies(updates):
                return [tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self.dtype)]

        if update not in self._ops:
            with self._remote.building():
                (self._ops[update],) = self._remote.locked(build)
        feeds = {self._fed: tf.convert_to_tensor(value, self.dtype).numpy()} if update else None
        return tf.convert_to_tensor(self._remote.run(self._ops[update], feeds), self.dtype)


tf.register_tensor_conversion_function(
    SharedVariable, lambda value, dtype=None, **_: tf.convert_to_tensor(value.read_value(), dtype)
)
