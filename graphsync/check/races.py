"""Finds updates that read a counter while the same run increments it.

BERT's learning rate does, and so does old Keras's Adam. One process sees either value and is none
the worse. Workers that see different ones end the step with slightly different weights.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, NamedTuple, Sequence

from graphsync.check import comparing, own_work, runs
from graphsync.ops import variables
from graphsync.ops.lowering import provenance
from graphsync.ops.lowering.graph_state import state_of
from graphsync.util import frames

CAUSE = "this counter is incremented while the updates read it"
FIX = "Increment it under tf.control_dependencies on the updates."


class Races(NamedTuple):
    """What one worker sees."""

    counters: dict[str, str]  # Their checksums.
    # For each update: its variable, and the line of the increment of each counter that it races.
    updates: list[tuple[str, dict[str, str]]]


def note(sess: Any) -> Races:
    plans = [plan for plan in list(state_of(sess.graph).built["plans"].values()) if plan.updates]
    counters = variables.listed([counter for plan in plans for counter, _ in plan.counters])
    with own_work.inside():
        sums = dict(zip(map(variables.name_of, counters), variables.checksums(sess, counters)))
    return Races(sums, [update for plan in plans for update in _updates(plan)])


def by_variable(workers: Sequence[Races]) -> dict[str, str]:
    """For each trained variable all of whose updates race, the line of an increment."""
    # One that counts a worker's own data is a true cause of drift.
    unequal = set(comparing.differing([races.counters for races in workers]))
    racing, others = {}, set()
    for variable, increments in workers[0].updates:
        lines = [line for counter, line in increments.items() if counter not in unequal]
        if lines:
            racing[variable] = lines[0]
        else:
            others.add(variable)
    return {variable: line for variable, line in racing.items() if variable not in others}


@functools.lru_cache(maxsize=8)
def _updates(plan: runs.Plan) -> list[tuple[str, dict[str, str]]]:
    updates = {op for _, op in plan.updates} - {op for _, op in plan.counters}
    earlier, users = provenance.ancestors(updates), collections.defaultdict(list)
    for op in earlier:
        for tensor in op.inputs:
            users[tensor.op].append(op)
    increments: dict[Any, dict[str, str]] = {op: {} for _, op in plan.updates}
    for counter, increment in plan.counters:
        readers = updates & provenance.downstream([counter.op], users)
        if readers and increment not in earlier and updates - provenance.ancestors([increment]):
            for op in readers:
                increments[op][variables.name_of(counter)] = frames.line_of(increment)
    return [(variables.name_of(variable), increments[op]) for variable, op in plan.updates]
