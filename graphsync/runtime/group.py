"""A group of workers: the handle that every collective is given."""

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


class Connection:
    """What carries one group's collectives. A task outside the group has no engine."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.hosts = 1  # How many the members are on.
        self.host_backend = "local"
        self.gpu_router: GpuRouter | None = None  # Only where NCCL may carry tensors.
        self.obstacle_at_start: str | None = 'the job\'s backend is not "auto" or "nccl"'

    @property
    def nccl_obstacle(self) -> str | None:
        """Why NCCL does not carry the tensors, as far as is known by now."""
        return self.obstacle_at_start if self.gpu_router is None else self.gpu_router.obstacle

    @property
    def backend(self) -> str:
        return self.host_backend if self.nccl_obstacle else "nccl"


class Pairing:
    """What tells which of one group's collectives pair. See ops/lowering/identity.py."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # Its GroupPart of each graph.
        self.graph_numbers = itertools.count()
        self.graph_serials = itertools.count()
        self.racing_threads: set[str] = set()


class JobWide:
    """What all the groups of a job share."""

    checks_drift = True

    def __init__(self) -> None:
        self.subgroups: dict[tuple[int, ...], Group] = {}
        self.stalls: Stalls | None = None  # Once there are subgroups.
        self.joins = 0  # How often all workers have called `join`.
        self.mismatch_type = errors.MismatchError  # Horovod's scripts expect another.


class Group:
    """Workers that run collectives together. `graphsync.group` makes one.

    `ranks`, `size`, `rank` and `included` are public. The rest is graphsync's own.

    Example:
        first = gs.group([0])
        assert (first.ranks, first.size(), first.included()) == ([0], 1, gs.rank() == 0)
    """

    def __init__(
        self, ranks: Sequence[int], layout: Layout, task_server: TaskServer, job_group: Group | None
    ) -> None:
        self._ranks, self._layout, self.task_server = tuple(ranks), layout, task_server
        self.place = self._ranks.index(layout.rank) if layout.rank in self._ranks else None
        self.job_group = job_group or self  # That of all workers. A ps has it too, from outside.
        self.job_wide: JobWide = JobWide() if job_group is None else job_group.job_wide
        self.connection = Connection()
        self.pairing = Pairing()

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

    def __deepcopy__(self, memo: object) -> Group:
        return self

    @property
    def is_chief(self) -> bool:
        return self.place == 0

    @property
    def engine(self) -> Engine:
        if self.connection.engine is None:
            raise self.not_a_member()
        return self.connection.engine

    @property
    def native_path(self) -> NativePath | None:
        engine = self.connection.engine
        return None if engine is None else engine.transport.native_path

    @property
    def device(self) -> str:
        return self.task_server.device

    @property
    def cpu_device(self) -> str:
        return self.device + "/device:CPU:0"

    def alone(self) -> Group:
        """A group of this worker only, for building. It has no engine, and needs none."""
        return Group([self.job_group.rank()], self._layout, self.task_server, self.job_group)

    def own_groups(self) -> list[Group]:
        """The groups of the job that this worker is in, beginning with that of all workers."""
        groups = [self.job_group, *list(self.job_wide.subgroups.values())]
        return [group for group in groups if group.connection.engine is not None]

    def to_raise(self, error: errors.RunError) -> errors.RunError:
        """A fresh copy of the error, of the type that the script expects."""
        is_mismatch = type(error) is errors.MismatchError
        return self.job_wide.mismatch_type(*error.args) if is_mismatch else error.again()

    def fail_job(self, error: errors.RunError) -> None:
        """Makes every pending and later collective of this worker raise, in all its groups."""
        for group in self.own_groups():
            group.engine.fail(error)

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
