"""The arguments of `init`, checked."""

from __future__ import annotations

import dataclasses
import numbers
import os
from typing import Any, Sequence

BACKENDS = ("auto", "host", "local", "shm", "mpi", "grpc", "nccl")
NUM_PS_VARIABLE = "GRAPHSYNC_NUM_PS"
ALLOW_HOSTS_VARIABLE = "GRAPHSYNC_ALLOW_HOSTS"


def check_seconds(name: str, value: Any) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, or None for no limit: got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit: got {value!r}")


def check_whole(name: str, value: Any, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer: got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}: got {value}")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}: got {value!r}")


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
