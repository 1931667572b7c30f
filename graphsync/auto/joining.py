"""Joins the workers in a job that the script does not see."""

from __future__ import annotations

from typing import TextIO

from graphsync.auto import environment, executor, interception
from graphsync.auto.answering import Answerer
from graphsync.auto.checking import Check
from graphsync.auto.chief import Chief
from graphsync.auto.flags import Flags
from graphsync.auto.room import Limit
from graphsync.cluster import launcher
from graphsync.cluster.options import Options
from graphsync.process.exits import stop_job
from graphsync.runtime import api, startup


def join(launchers: dict[str, str], flags: Flags, output: TextIO) -> Chief:
    cards = environment.take_back_choice_of_cards()
    with environment.launcher_shown(launchers):
        job = startup.join(Options())
    if job.layout.ps or job.layout.rank is None:
        stop_job("--auto cannot run in a job with a ps or an evaluator: start only workers", 2)
    job.group.engine.on_stop = lambda reason: None
    if job.group.connection.gpu_router is not None:
        job.group.connection.gpu_router.expects_gpus = False
    if job.layout.rank:
        executor.serve(job)
    job.ends_with_its_chief = True
    launcher.release_environment()
    api.init(backend="local")
    limit = Limit(flags.memory, job.task_server.local_size)
    if flags.question is not None:
        chief: Chief = Answerer(job, flags.question, output)
    else:
        chief = Chief(
            job, flags.always_splits or flags.checks, Check() if flags.checks else None, limit
        )
    interception.install(chief)
    environment.apply({environment.CARDS: cards})  # As if the script had chosen them only now.
    return chief
