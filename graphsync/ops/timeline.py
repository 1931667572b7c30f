"""Starts and stops the timeline in the middle of a job. All workers call these together."""

from __future__ import annotations

from graphsync.engine import timeline
from graphsync.ops.allgather import gather_objects
from graphsync.ops.broadcast import send_object
from graphsync.runtime.job import Job
from graphsync.runtime.tracing import Tracing
from graphsync.util.base_errors import SetupError


def start(job: Job, given: str) -> None:
    stop(job)
    path = problem = None
    try:
        path = timeline.checked_path(given, "the timeline") if job.group.is_chief else None
    except SetupError as error:
        problem = error
    path, problem = send_object(job.group, (path, problem), 0, "start_timeline")
    if problem is not None:
        raise problem
    job.tracing = Tracing(str(path), job.layout, job.group.engine, job.mailbox)
    gather_objects(job.group, None, "start_timeline")


def stop(job: Job) -> None:
    tracing, job.tracing = job.tracing, None
    if tracing is not None:
        tracing.stop(lambda events: gather_objects(job.group, events, "stop_timeline"))
