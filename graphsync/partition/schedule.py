"""Holds a program's writes back until its run can no longer be given up.

A run is given up if a worker fails, or if it takes a branch that has not been compared with the
whole step. So each write waits at a gate for all collectives and for all such branches. A write
that one of those depends on cannot wait. It is early, and the chief keeps the value from before.
"""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence

from graphsync.partition.layouts import Partial, Share, Split
from graphsync.partition.program import Compute, Program, Relayout
from graphsync.partition.step import nodes, ordering, roles, scopes
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.roles import Role


class Schedule(NamedTuple):
    watched: Collection[Out]  # The predicates whose way decides what is split.
    gated: Collection[Node]  # The writes and effects that wait at the gate.
    early: Collection[Node]  # Those that cannot.
    final: Collection[Node]  # The early effects, after which a run can no longer be repeated.
    late: Collection[Node]  # The gated nodes, and all that follows them.
    # The gate waits for the collectives, and for these. Those that are `unconfirmed` may fail on
    # one worker and lead to no collective, so one more tells the chief that they have not.
    awaited: Sequence[Node]
    unconfirmed: Sequence[Node]


def schedule(program: Program) -> Schedule:
    step = program.step
    split, sending = set(), set()
    for instruction in program.instructions:
        if isinstance(instruction, Compute):
            for layout in (*instruction.candidate.inputs, *instruction.candidate.outputs):
                if isinstance(layout, (Split, Partial)):
                    split.add(instruction.node)
                    break
        elif isinstance(instruction, Relayout) and instruction.is_collective:
            if not isinstance(instruction.source, Share):  # That may follow the variable's update.
                sending.add(instruction.tensor.node)
    live = list(program.facts.nodes)
    inside = {node.scope for node in split if node.type not in nodes.SWITCHES}
    merges = [node for node in split if node.type in nodes.MERGES]
    inside.update(scopes.scope_of(given) for merge in merges for given in merge.inputs)
    watched = {predicate for scope in inside for predicate, _ in scope.conditions}
    switches = [n for n in live if n.type in nodes.SWITCHES and scopes.predicate_of(n) in watched]
    watched = {scopes.predicate_of(node) for node in switches}
    units = ordering.units(live)

    def before(starts: set[Node]) -> set[Node]:
        """The `starts`, and the nodes that they wait for. A loop counts as one node."""
        found = set(starts)
        for unit in reversed(units):
            if not found.isdisjoint(unit):
                for node in unit:
                    found.add(node)
                    found.update([given.node for given in node.inputs], node.controls)
                    found.update(step.after.get(node, ()))
        return found

    confirmed = before(sending)
    unconfirmed = [n for n in live if n in split and n not in confirmed and _may_fail(n)]
    changes = [node for node in live if node.role in (Role.WRITE, Role.EFFECT)]
    in_loops = [node for node in changes if node.scope.frames]
    more = {*unconfirmed, *switches, *in_loops} - confirmed
    first = confirmed | before(more) if more else confirmed
    gated = {node for node in changes if node not in first}
    late = set(gated)
    for unit in units:
        if late and unit[0] not in first:
            for node in unit:
                if not late.isdisjoint([*nodes.sources(node), *step.after.get(node, ())]):
                    late.update(unit)
                    break
    checks = [n for n in live if n.role is Role.ON_CHIEF and roles.has_state(n) and n not in late]
    checks = [node for node in checks if not roles.is_handle(node)]
    early = [node for node in changes if node in first]
    final = [node for node in early if node.role is Role.EFFECT and not _can_be_replayed(node)]
    return Schedule(watched, gated, early, final, late, switches + checks, unconfirmed)


def _can_be_replayed(node: Node) -> bool:
    """The results of a Python function are kept. They would not fit other random numbers."""
    if node.type not in roles.PYTHON_CALLS:
        return False
    return not any(roles.is_random(n) and not roles.is_seeded(n) for n in nodes.reachable([node]))


def _may_fail(node: Node) -> bool:
    """Whether a node may fail on one worker alone. A sharded update has the same checks on all."""
    if node.role is Role.WRITE or node.type == nodes.INPUT:
        return False
    return node.type not in nodes.FLOW and node.type not in roles.READ_THE_SHAPE
