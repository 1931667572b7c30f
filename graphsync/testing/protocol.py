"""What the test's process and its tasks tell each other."""

from __future__ import annotations

import signal
from typing import Any, NamedTuple

DUMP_STACKS = signal.SIGPROF  # A monitored session takes SIGUSR2 for itself.


class Order(NamedTuple):
    """Tells a task to run this test."""

    module: str
    path: str
    case: str
    method: str
    options: dict[str, Any]
    sys_path: list[str]
    cwd: str
    flags: list[str]
    v1_modes: list[str]
    shared_dir: str = ""


class Report(NamedTuple):
    failure: str | None = None
    skip: str | None = None
