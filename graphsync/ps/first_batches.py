"""Notices that every worker trains on the same rows, from the batches of the first steps.

The workers compare digests when they meet anyway: in the check for drift, or after a step on a ps.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import Operation, RunCall, Tensor
from graphsync.engine.request import digest
from graphsync.ops import variables
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.runtime.group import Group
from graphsync.util.checks import is_switched_off
from graphsync.util.errors import MismatchError

_STEPS = 3
_SWITCH = "GRAPHSYNC_CHECK_ROWS"


class _Step(NamedTuple):
    forward: set[Operation]  # What its gradients are computed from.
    taken: list[Tensor]  # The batches that it takes from an iterator or a queue.


class FirstBatches(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._is_done = is_switched_off(_SWITCH) or not group.job_wide.checks_drift
        self._steps = runs.Cache(self._look_at)
        self._batches: list[int] = []
        self._everything: list[list[str]] = []

    def _look_at(self, ends: Sequence[Operation | Tensor], fed: Sequence[Tensor]) -> _Step | None:
        ops = ancestry.ancestors(ends, ancestry.cut_by(fed))
        syncs = provenance.syncs_among(self.state.graph, ops)
        given = [tensor for each in syncs for tensor in each.given]
        given = [tensor for tensor in given if tensor.graph is self.state.graph]
        if not given:
            return None
        forward = ancestry.ancestors(given, ancestry.cut_by(fed)) & ops
        return _Step(forward, ancestry.batches_taken(forward))

    def reroute(self, run: compat.Run) -> compat.Run:
        return run if self._is_done else functools.partial(self._run, run)

    def _run(self, run: compat.Run, call: RunCall) -> list[Any]:
        feeds, fed = call.feeds_by_name(), call.fed
        step = self._steps.get(call.ends, fed) if call.handle is None else None
        if step is None:
            return run(call)
        known = {*feeds, *(tensor.name for tensor in call.fetches)}
        fetches = [*call.fetches, *(tensor for tensor in step.taken if tensor.name not in known)]
        results = list(run(call._replace(fetches=fetches)))
        values = dict(zip([tensor.name for tensor in fetches], results))
        used = [feeds[t.name] for t in fed if not step.forward.isdisjoint(t.consumers())]
        self._note(step, [*used, *(values[t.name] for t in step.taken if t.name in values)])
        return results[: len(call.fetches)]

    def _note(self, step: _Step, inputs: Sequence[np.ndarray]) -> None:
        arrays = [np.asarray(value) for value in inputs]
        checksums = list(map(variables.checksum, arrays))
        batch = [each for each, array in zip(checksums, arrays) if array.size > 1]
        self._batches.append(digest(sorted(batch)))
        self._everything.append(sorted(checksums))
        if len(self._batches) < _STEPS:
            return
        self._is_done = True
        if len(set(self._batches)) == _STEPS:  # A benchmark repeats one batch, on purpose.
            # A graph that takes its own rows out of a whole batch has the rank in a constant.
            constants = [op.node_def.attr["value"] for op in step.forward if op.type == "Const"]
            built = sorted(digest(value.SerializeToString()) for value in constants)
            self.state.first_batches = digest((self._everything, built))


def refuse_equal(group: Group, digests: Sequence[int | None]) -> None:
    """Fails the job if all workers have the same digest of their first batches."""
    if len(digests) == group.size() and len(set(digests)) == 1 and digests[0] is not None:
        error = MismatchError(
            f"every worker has read the same rows in its first {_STEPS} steps, so they all do one "
            "worker's work. Give each its own: data[rank::size], dataset.shard(size, rank), or a "
            f"shuffle whose seed has the rank in it. If that is meant, set {_SWITCH}=0."
        )
        group.fail_job(error)
        raise group.to_raise(error)


runs.STANDARD.append(FirstBatches)
