"""The arguments of `init`, checked."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Sequence

from graphsync.util.checks import check_choice, check_seconds, check_whole

BACKENDS = ("auto", "host", "local", "shm", "mpi", "grpc", "nccl")
NUM_PS_VARIABLE = "GRAPHSYNC_NUM_PS"
TIMELINE_VARIABLE = "GRAPHSYNC_TIMELINE"
ALLOW_HOSTS_VARIABLE = "GRAPHSYNC_ALLOW_HOSTS"


@dataclasses.dataclass(frozen=True)
class Options:
    num_ps: int | None = None
    backend: str = "auto"
    timeout_secs: float | None = 1800
    deadlock_secs: float | None = 50
    comm: Any = None
    cluster: Any = None
    job_name: str | None = None
    task_index: int | str | None = None
    servers: bool = False
    block_ps: bool = True
    allow_hosts: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.num_ps is not None:
            check_whole("num_ps", self.num_ps, 0)
        check_choice("backend", self.backend, BACKENDS)
        check_seconds("timeout_secs", self.timeout_secs)
        check_seconds("deadlock_secs", self.deadlock_secs)
        if self.cluster is None and (self.job_name is not None or self.task_index is not None):
            raise ValueError("job_name and task_index pick a task of a cluster: pass cluster= too")
        if self.cluster is not None and self.job_name is None:
            raise ValueError('cluster= needs job_name= ("worker" or "ps") and task_index=')

    @property
    def wanted_ps(self) -> int | None:
        text = os.environ.get(NUM_PS_VARIABLE, "").strip()
        if self.num_ps is not None or not text:
            return self.num_ps
        if not text.isdigit():
            raise ValueError(f"{NUM_PS_VARIABLE} must be a whole number: got {text!r}")
        return int(text)

    @property
    def extra_hosts(self) -> list[str]:
        given = self.allow_hosts
        if given is None:
            given = os.environ.get(ALLOW_HOSTS_VARIABLE, "")
        return (given if isinstance(given, str) else ",".join(given)).replace(",", " ").split()

    def differences(self, other: Options) -> str:
        names = [name for name, value in vars(self).items() if value != getattr(other, name)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
