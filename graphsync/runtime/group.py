"""Group."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Sequence

from graphsync.cluster.layout import Layout
from graphsync.cluster.task_server import TaskServer
from graphsync.engine import reports
from graphsync.engine.engine import Engine
from graphsync.engine.gpu import GpuRouter
from graphsync.engine.stalls import Stalls
from graphsync.native.path import NativePath
from graphsync.util import errors


class Group:
    """Workers that run collectives together. `graphsync.group` makes one.

    `ranks`, `size`, `rank` and `included` are public. The rest is graphsync's own: a group owns an
    engine, and through it the transports, and whatever communicates is given one.

    Example:
        first = gs.group([0])
        assert (first.ranks, first.size(), first.included()) == ([0], 1, gs.rank() == 0)
    """

    checks_drift = True

    def __init__(
        self, ranks: Sequence[int], layout: Layout, task_server: TaskServer, job_group: Group | None
    ) -> None:
        self._ranks, self._layout, self.task_server = tuple(ranks), layout, task_server
        self.job_group = job_group or self  # That of all workers. A ps has it too, from outside.
        self.subgroups: dict[tuple[int, ...], Group] = {}
        self.place = self._ranks.index(layout.rank) if layout.rank in self._ranks else None
        self.host_backend = "local"
        self.hosts = 1  # How many its members are on.
        self.nccl_obstacle: str | None = (
            'the job\'s backend is not "auto" or "nccl"'  # At the start.
        )
        self.gpu_router: GpuRouter | None = None  # Only where NCCL may carry tensors.
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # Its part of each that it serves.
        self.graph_numbers = itertools.count()
        self.graph_serials = itertools.count()
        self.mismatch_type = errors.MismatchError  # Horovod's scripts expect another.
        self.joins = 0  # How often all have called `join`.
        self.racing_threads: set[str] = set()
        self.stalls: Stalls | None = None  # Once there are subgroups.
        self._engine: Engine | None = None

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the job, in ascending order."""
        return list(self._ranks)

    def size(self) -> int:
        """The number of members."""
        return len(self._ranks)

    def rank(self) -> int:
        """This worker's place among the members. Raises if it is not one."""
        if self.place is None:
            raise self.not_a_member()
        return self.place

    def included(self) -> bool:
        """Whether this worker is a member."""
        return self.place is not None

    def __repr__(self) -> str:
        return f"graphsync.group({self.ranks})"

    def __deepcopy__(self, memo: Any) -> Group:
        return self

    @property
    def is_chief(self) -> bool:
        return self.place == 0

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise self.not_a_member()
        return self._engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def native_path(self) -> NativePath | None:
        return None if self._engine is None else self._engine.transport.native_path

    @property
    def backend(self) -> str:
        obstacle = self.nccl_obstacle if self.gpu_router is None else self.gpu_router.obstacle
        return self.host_backend if obstacle else "nccl"

    @property
    def device(self) -> str:
        return self.task_server.device

    @property
    def cpu_device(self) -> str:
        return self.device + "/device:CPU:0"

    def alone(self) -> Group:
        """A group of this worker only, for building. It has no engine, and needs none."""
        return Group([self.job_group.rank()], self._layout, self.task_server, self.job_group)

    def with_subgroups(self) -> list[Group]:
        """This group and its subgroups, as far as this worker is in them."""
        return [group for group in (self, *list(self.subgroups.values())) if group._engine]

    def to_raise(self, error: errors.RunError) -> errors.RunError:
        is_mismatch = type(error) is errors.MismatchError
        return self.job_group.mismatch_type(*error.args) if is_mismatch else error.again()

    def fail(self, error: errors.RunError) -> None:
        for group in self.with_subgroups():
            group.engine.fail(error)

    def leave(self, error: errors.RunError | None) -> None:
        for group in self.with_subgroups():
            if group.gpu_router is not None:
                group.gpu_router.close(error)
            group.engine.leave(error)
        if self.stalls is not None:
            self.stalls.engine.leave()

    def not_a_member(self) -> errors.NotAMemberError:
        if self._layout.rank is not None:
            return errors.NotAMemberError(
                f"worker {self._layout.rank} is not in the group of "
                f"{reports.name_workers(self._ranks)}. Guard the call with `if group.included():`."
            )
        return errors.NotAMemberError(
            f"this task is {self._layout.me}: only workers have a rank and take part in "
            "collectives. Guard the call with is_ps() or is_chief()."
        )
