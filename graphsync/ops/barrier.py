"""barrier: waits for all workers, at once or in a graph."""

from __future__ import annotations

from typing import Sequence

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import Operation, tf
from graphsync.engine.exchange import Exchange
from graphsync.engine.reports import ArrayLayout
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.collective import Collective, StandIn
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.util.checks import check_seconds


def barrier(
    name: str | None = None, *, timeout_secs: float | None = None, group: Group | None = None
) -> None:
    """Returns once every worker has called it.

    Args:
        name: Appears in messages, and must be the same on all workers.
        timeout_secs: Replaces the job's limit. Running out of time fails the job.
        group: As for `allreduce`.

    Example:
        if gs.is_chief():
            print("preparing the data")
        gs.barrier("data ready", timeout_secs=600)
    """
    check_seconds("timeout_secs", timeout_secs)
    lower.now(Barrier(api.group_of(group), name), timeout_secs=timeout_secs)


class Barrier(Exchange, Collective):
    kind = operation = "barrier"


class _BarrierOp(Allreduce):
    """A barrier in a graph. The first worker cannot join, as on a ps it has the update to apply."""

    def stand_in(self, layout: ArrayLayout, joined: Sequence[int]) -> StandIn | None:
        return None if 0 in joined else super().stand_in(layout, joined)


def barrier_op(group: Group, kind: str, reduction: provenance.Reduction | None = None) -> Operation:
    """An op that ends once every worker's control dependencies on it have run."""
    collective = _BarrierOp(group, "sum", None, kind)
    collective.reduction = reduction
    with compat.placed_on(group.cpu_device):
        results = lower.lower(collective, [tf.constant([])])
    if reduction is not None:
        provenance.mark(results, reduction)
    return results[0].op
