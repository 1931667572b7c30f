"""Lets one node wait for another, even if that lies in a cond or a loop that it is not in.

A plain control edge will not do: it cannot leave a loop, and from a branch that is not taken it
would keep the waiting node from running.
"""

from __future__ import annotations

import collections
from typing import Callable, Sequence

from graphsync.partition.lowering.writer import Writer
from graphsync.partition.rules.worker import Ref
from graphsync.partition.step import nodes, ordering
from graphsync.partition.step.nodes import Node, Out, Scope, Unsplittable


class Waiting:
    def __init__(
        self,
        writer: Writer,
        order: Sequence[Node],
        predicate: Callable[[Out], Ref],
    ) -> None:
        """`predicate` gives the plan's replicated tensor for a predicate of the step."""
        self._writer, self._predicate = writer, predicate
        self._places = {node: place for place, node in enumerate(order)}
        self._exits: dict[tuple[str, ...], list[Node]] = collections.defaultdict(list)
        for node in order:
            if node.type in nodes.EXITS:
                self._exits[ordering.frames_of_member(node)].append(node)
        self._made: dict[tuple[str, Scope], list[str]] = {}

    def for_node(self, name: str, own: Scope, scope: Scope) -> list[str]:
        """What a node in `scope` waits for, to follow the node `name` of the scope `own`."""
        if own is scope or (own.frames == scope.frames and own.conditions <= scope.conditions):
            return [name]
        if (name, scope) not in self._made:
            self._made[name, scope] = self._bridge(name, own, scope)
        return self._made[name, scope]

    def _bridge(self, name: str, own: Scope, scope: Scope) -> list[str]:
        writer, depth = self._writer, 0
        while own.frames[depth:] and own.frames[: depth + 1] == scope.frames[: depth + 1]:
            depth += 1
        if len(own.frames) > depth:
            # What only reads leads to an Exit. A loop that changes anything takes its turns one
            # after another, so there the Exits follow all else.
            exits = self._exits[own.frames[: depth + 1]]
            return [n for e in exits for n in self.for_node(writer.prefix + e.name, e.scope, scope)]
        left = sorted(own.conditions - scope.conditions, key=lambda c: -self._places[c[0].node])
        for predicate, way in left:
            if way is None:
                raise Unsplittable("it has Switches and Merges that make no cond", predicate.node)
            frames = predicate.node.scope.frames
            with writer.placed(own.frames):
                flag = writer.lift(self._predicate(predicate), len(frames))
                ways = writer.outputs("Switch", flag, flag)
                ways[way] = writer.op("Identity", ways[way], after=[name])
                name = writer.op("Merge", *ways).name
        if len(scope.frames) > depth:
            with writer.placed(own.frames):
                token = writer.op("Identity", 0, after=[name])
            with writer.placed(scope.frames):
                name = writer.lift(token, depth).name
        return [name]
