"""Finds updates that read a counter while the same run increments it.

BERT's learning rate does, and so does old Keras's Adam. One process sees either value and is none
the worse. Workers that see different ones end the step with slightly different weights.
"""

from __future__ import annotations

import functools
from typing import Any

import graphsync as gs
from graphsync.auto import comparing, meeting, runs
from graphsync.ops import variables
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.provenance import ancestors
from graphsync.util.tf_compat import Operation


def by_variable(sess: Any) -> dict[str, Operation]:
    """For each trained variable all of whose updates race, the increment. All workers call it."""
    plans = [plan for plan in list(state_of(sess.graph).built["plans"].values()) if plan.updates]
    counters = variables.listed([counter for plan in plans for counter, _ in plan.counters])
    with meeting.inside():
        mine = dict(zip(map(variables.name_of, counters), variables.checksums(sess, counters)))
    # One that counts a worker's own data is a true cause of drift.
    unequal = frozenset(comparing.differing(gs.allgather_object(mine)))
    racing, others = {}, set()
    for plan in plans:
        increments = _by_reader(plan, unequal)
        for variable, update in plan.updates:
            if update in increments:
                racing[variables.name_of(variable)] = increments[update]
            else:
                others.add(variables.name_of(variable))
    return {name: increment for name, increment in racing.items() if name not in others}


@functools.lru_cache(maxsize=8)
def _by_reader(plan: runs.Plan, left_out: frozenset[str]) -> dict[Operation, Operation]:
    updates = {op for _, op in plan.updates} - {op for _, op in plan.counters}
    earlier, found = ancestors(updates), {}
    for counter, increment in plan.counters:
        is_ordered = increment in earlier or updates <= ancestors([increment])
        if is_ordered or variables.name_of(counter) in left_out:
            continue
        stack = [counter.op]
        while stack:
            for user in [op for output in stack.pop().outputs for op in output.consumers()]:
                if user in earlier and user not in found:
                    found[user] = increment
                    stack.append(user)
    return found
