"""Gives the script this task's server when it asks TensorFlow to start one at the same address.

`train_and_evaluate` does, and so does most code that was written for a cluster. The port is taken,
and a server of TensorFlow's own would be open to everybody.
"""

from __future__ import annotations

from typing import Any

from graphsync import compat
from graphsync.cluster.layout import split_address
from graphsync.compat import Method, tf
from graphsync.runtime.job import Job

_jobs: list[Job] = []


class _TasksServer(tf.train.Server):
    _job: Job

    @property
    def target(self) -> str:
        return self._job.task_server.target()

    def start(self) -> None:
        self._job.task_server.target()

    def join(self) -> None:
        """Unlike TensorFlow's, it ends the process once the workers are done."""
        self._job.serve()

    def __del__(self) -> None:
        pass


def stand_in_for(job: Job) -> None:
    if not _jobs:
        compat.patch(tf.train.Server, "__init__", _initialize)
    _jobs[:] = [job]


def _initialize(
    original: Method,
    self: Any,
    server_or_cluster_def: Any,
    job_name: str | None = None,
    task_index: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    job, given = _jobs[0], server_or_cluster_def
    definition = given
    if not isinstance(given, tf.train.ServerDef):
        cluster = tf.train.ClusterSpec(given)
        definition = tf.train.ServerDef(
            cluster=cluster.as_cluster_def(),
            job_name=job_name or "".join(cluster.jobs[:1]),
            task_index=task_index or 0,
        )
    tasks = {each.name: each.tasks for each in definition.cluster.job}
    address = tasks.get(definition.job_name, {}).get(definition.task_index, "")
    port = split_address(job.layout.addresses[job.layout.me])[1]
    if job.liveness is None or not address.strip().endswith(f":{port}"):
        return original(self, given, job_name, task_index, *args, **kwargs)
    self.__class__, self._job = _TasksServer, job
    compat.describe_server(self, definition)
    job.task_server.runs_sessions = True
