"""Group."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from graphsync.cluster.layout import Layout
from graphsync.cluster.task_server import TaskServer
from graphsync.engine.engine import Engine
from graphsync.engine.gpu import GpuRouter
from graphsync.native.path import NativePath
from graphsync.util import errors
from graphsync.util.log import logger


class Group:
    """Workers that run collectives together. It owns their engine, and through it the transports.

    Whatever communicates is given one. A ps has the job's group too, but is not a member of it.
    """

    def __init__(self, layout: Layout, task_server: TaskServer) -> None:
        self.size = len(layout.workers)
        self.task_server = task_server
        self.host_backend = "local"
        self.expects_nccl = False
        self.gpu_router: GpuRouter | None = None  # Only where NCCL may carry tensors.
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # The state of each that it serves.
        self.graph_numbers = itertools.count()
        self.graph_serials = itertools.count()
        self._layout = layout
        self._engine: Engine | None = None
        self._warned: set[str] = set()

    @property
    def rank(self) -> int:
        if self._layout.rank is None:
            raise self._not_a_member()
        return self._layout.rank

    @property
    def is_chief(self) -> bool:
        return self._layout.rank == 0

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise self._not_a_member()
        return self._engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def native_path(self) -> NativePath | None:
        return None if self._engine is None else self._engine.transport.native_path

    @property
    def backend(self) -> str:
        uses_nccl = self.expects_nccl if self.gpu_router is None else not self.gpu_router.obstacle
        return "nccl" if uses_nccl else self.host_backend

    @property
    def device(self) -> str:
        return self.task_server.device

    @property
    def cpu_device(self) -> str:
        return self.device + "/device:CPU:0"

    def warn_once(self, topic: str, message: str) -> None:
        """For what every worker notices, and the chief alone need say."""
        if self.is_chief and topic not in self._warned:
            self._warned.add(topic)
            logger.warning("graphsync: %s", message)

    def fail(self, error: errors.RunError) -> None:
        if self._engine is not None:
            self._engine.fail(error)

    def leave(self, error: errors.RunError | None) -> None:
        if self.gpu_router is not None:
            self.gpu_router.close(error)
        if self._engine is not None:
            self._engine.leave(error)

    def _not_a_member(self) -> errors.SetupError:
        return errors.SetupError(
            f"this task is {self._layout.me}: only workers have a rank and take part in "
            "collectives. Guard the call with is_ps() or is_chief()."
        )
