"""Readies a graph whose Sessions run on servers."""

from __future__ import annotations

import collections
from typing import Sequence

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import BaseSession, Graph, Operation, tf
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.ps import arrivals, containers, fresh_reads, limits, steps
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job


class Placed(runs.Observer):
    """What the device setters of a graph have put on a ps."""

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.ops: list[Operation] = []
        self.by_default: set[Operation] = set()  # Those for which the script has named no job.
        self.ps_bytes: collections.Counter[int] = collections.Counter()

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        """Takes local variables, such as a metric's, back to the worker.

        A device function runs before a variable enters its collections, and so cannot tell.
        """
        local = self.state.graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)
        moved = {v.op for v in local if not v.trainable} & self.by_default
        self.by_default.difference_update(ops)
        if moved:
            for op in ops:
                partners = [name[5:].decode() for name in op.colocation_groups()]
                follows = moved.intersection(map(op.graph.get_operation_by_name, partners))
                reads = any(ancestry.origin(tensor) in moved for tensor in op.inputs)
                if (follows or reads) and tf.DeviceSpec.from_string(op.device).job == "ps":
                    compat.set_device(op, self.group.device)


def watch(job: Job, graph: Graph) -> Placed:
    placed = runs.observer(Placed, job.group, graph)
    runs.observer(containers.Containers, job.group, graph).job = job
    runs.observer(limits.SizeChecks, job.group, graph)
    if job.layout.ps:
        runs.observer(fresh_reads.FreshReads, job.group, graph)
    if job.layout.ps and job.group.size() > 1:
        runs.observer(arrivals.Arrivals, job.group, graph)
        runs.observer(steps.OnceAStep, job.group, graph)
    return placed
