"""Carries the newest weights from one task to others, through the state server."""

from __future__ import annotations

import time
import weakref
from typing import Any, Iterable

import numpy as np

from graphsync.analysis import provenance
from graphsync.compat import BaseSession, Operation, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.variables import describe, dtype_of, listed
from graphsync.ps import state_server
from graphsync.runtime import api
from graphsync.runtime.job import Job
from graphsync.util.checks import check_seconds, check_whole
from graphsync.util.deadline import Deadline
from graphsync.util.errors import PeerFinishedError


class WeightChannel:
    """Carries the newest weights from a learner to actors. Nobody waits for anybody.

    Args:
        name: The tasks that give the same name share the channel.
        variables: This task's copy of the weights. They match by position, shape and dtype.

    Example:
        gs.init(servers=True)
        weight = tf.Variable(float(gs.rank()))
        channel = gs.WeightChannel("policy", [weight])
        with gs.Session() as sess:
            sess.run(weight.initializer)
            channel.publish(sess) if gs.is_chief() else channel.pull(sess, min_version=1)
            assert sess.run(weight) == 0
    """

    def __init__(self, name: str, variables: Iterable[Variable]) -> None:
        state_server.resource_name("channel", name)
        self._name = name
        self._variables = listed(variables)
        if not self._variables:
            raise ValueError("the channel has no variables: build the model first")
        for variable in self._variables:
            provenance.allow_drift(variable)
        self._job = api.current()
        self._job.state_server_target()
        self._store: _Store | None = None
        self._loaded = 0
        self._loaded_into: Any = None

    def publish(self, sess: BaseSession | None = None) -> int:
        """Stores the variables' values as the next version, and returns its number, from 1."""
        version = self._open().put(variables.read(sess, self._variables))
        self._remember(version, sess)
        return version

    def pull(
        self,
        sess: BaseSession | None = None,
        *,
        min_version: int = 0,
        timeout_secs: float | None = None,
    ) -> int:
        """Loads the newest whole version, if it is new, and returns its number: 0 if none exists.

        Args:
            sess: The Session that holds graph variables.
            min_version: Waits until this version has been published.
            timeout_secs: For that wait. By default, the job's.
        """
        check_whole("min_version", min_version, 0)
        check_seconds("timeout_secs", timeout_secs or None)
        job, store = self._job, self._open()
        limit = job.options.timeout_secs if timeout_secs is None else timeout_secs
        deadline = Deadline(limit, "timeout_secs")
        while True:
            deserted = job.liveness is not None and job.liveness.others_have_left()
            version = store.version()
            if version >= min_version:
                break
            what = f'version {min_version} of channel "{self._name}", which is at {version}'
            if deserted:
                raise PeerFinishedError(
                    f"every other task has finished, so nobody will publish {what}"
                )
            deadline.check(what)
            time.sleep(min(0.05, 0.001 + deadline.waited / 10))
        holder = sess or tf.get_default_session()
        same_place = holder is (self._loaded_into and self._loaded_into())
        if version and not (version == self._loaded and same_place):
            newest, *values = store.get()
            version = int(newest)
            variables.write(sess, self._variables, values)
            self._remember(version, sess)
        return version

    def _remember(self, version: int, sess: BaseSession | None) -> None:
        holder = sess or tf.get_default_session()
        self._loaded, self._loaded_into = version, holder and weakref.ref(holder)

    def _open(self) -> _Store:
        if self._store is None:
            shared = self._job.shared
            key = ("channel", self._name, ", ".join(map(describe, self._variables)))
            if key not in shared:
                shared[key] = _Store(self._job, self._name, self._variables, key[2])
            self._store = shared[key]
        return self._store


class _Store:
    """The channel's variables on the state server. Its lock is held only to swap references."""

    def __init__(self, job: Job, name: str, like: list[Variable], description: str) -> None:
        self._remote = remote = state_server.Remote(job, "channel", name)
        write, read = tf.raw_ops.AssignVariableOp, tf.raw_ops.ReadVariableOp
        dtypes = [dtype_of(variable) for variable in like]
        with remote.building():
            counter = state_server.handle(remote.shared_name, tf.int64, [])
            slots = [
                state_server.handle(f"{remote.shared_name}/{i}", d, None)
                for i, d in enumerate(dtypes)
            ]
            self._fed = [tf.placeholder(dtype) for dtype in dtypes]
            self._version = read(resource=counter, dtype=tf.int64)

            def put() -> list[Tensor]:
                with tf.control_dependencies(
                    [write(resource=s, value=v) for s, v in zip(slots, arrived)]
                ):
                    count = tf.raw_ops.AssignAddVariableOp(
                        resource=counter, value=tf.constant(1, tf.int64)
                    )
                with tf.control_dependencies([count]):
                    return [read(resource=counter, dtype=tf.int64)]

            def get() -> list[Tensor]:
                return [
                    read(resource=r, dtype=d)
                    for r, d in zip([counter, *slots], [tf.int64, *dtypes])
                ]

            def create() -> Operation:
                return write(resource=counter, value=tf.constant(0, tf.int64))

            arrived = tf.identity_n(self._fed)
            with tf.control_dependencies(arrived):
                (self._put,) = remote.locked(put)
            self._get = remote.locked(get)
        remote.claim(description, create)

    def version(self) -> int:
        return int(self._remote.run(self._version))

    def put(self, values: list[np.ndarray]) -> int:
        return int(self._remote.run(self._put, dict(zip(self._fed, values))))

    def get(self) -> list[np.ndarray]:
        return self._remote.run(self._get)
