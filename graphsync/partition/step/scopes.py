"""Finds the loops that each node is in, and the conditions on which it runs."""

from __future__ import annotations

from typing import Sequence

from graphsync.compat import tf
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out, Scope


def predicate_of(switch: Node) -> Out:
    """The tensor that decides a Switch or a LoopCond. All Switches of one cond have the same."""
    predicate = switch.inputs[-1]
    while predicate.node.type in ("Identity", "LoopCond"):
        predicate = predicate.node.inputs[0]
    return predicate


def scope_of(tensor: Out) -> Scope:
    """The scope of a tensor's node, but a Switch gives each output on one more condition."""
    node = tensor.node
    if node.type not in nodes.SWITCHES:
        return node.scope
    return Scope(node.scope.frames, node.scope.conditions | {(predicate_of(node), tensor.port)})


def _all_of(scopes: Sequence[Scope]) -> Scope:
    result = TOP_LEVEL
    for scope in scopes:
        if result is TOP_LEVEL:
            result = scope
        elif scope is not TOP_LEVEL and scope != result:
            frames = max(result.frames, scope.frames, key=len)
            result = Scope(frames, result.conditions | scope.conditions)
    return result


def _any_of(merge: Node, scopes: Sequence[Scope]) -> Scope:
    possible = [
        scope.conditions
        for scope in scopes
        if len({predicate for predicate, _ in scope.conditions}) == len(scope.conditions)
    ] or [scopes[0].conditions]
    shared = frozenset.intersection(*possible)
    own = [conditions - shared for conditions in possible]
    single = {condition for conditions in own if len(conditions) == 1 for condition in conditions}
    has_both_ways = any((predicate, 1) in single for predicate, way in single if way == 0)
    if all(own) and not has_both_ways:
        shared |= {(Out(merge), None)}
    return Scope(scopes[0].frames, shared)


def assign(order: Sequence[Node]) -> None:
    """Sets each node's `scope`. That of an Enter or an Exit is its output's."""
    if not any(node.type in nodes.FLOW for node in order):
        for node in order:
            node.scope = TOP_LEVEL
        return
    for node in order:
        scopes = [scope_of(given) for given in node.inputs if given.node.type not in nodes.NEXTS]
        if node.type in nodes.MERGES:
            scope = _any_of(node, scopes)
        else:
            scope = _all_of(scopes + [control.scope for control in node.controls])
        if node.type in nodes.ENTERS:
            frame = tf.compat.as_str(node.attr("frame_name"))
            scope = Scope((*scope.frames, frame), scope.conditions)
        elif node.type in nodes.EXITS:
            outer = scope.frames[:-1]
            kept = [c for c in scope.conditions if len(c[0].node.scope.frames) <= len(outer)]
            scope = Scope(outer, frozenset(kept))
        node.scope = scope if scope.frames or scope.conditions else TOP_LEVEL
