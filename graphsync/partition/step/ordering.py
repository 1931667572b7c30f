"""Puts a step's nodes in an order in which TensorFlow could run them."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Sequence

from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import EXITS, NEXTS, Node, Unsplittable


def _after_their_sources(
    roots: Iterable[Any], sources: Callable[[Any], Sequence[Any]]
) -> list[Any]:
    """A depth-first search. `sources` may give stand-ins, which are no nodes."""
    result: list[Any] = []
    is_done: dict[Any, bool] = {}
    for root in roots:
        if root in is_done:
            continue
        is_done[root], stack = False, [(root, iter(sources(root)))]
        while stack:
            for source in stack[-1][1]:
                state = is_done.get(source)
                if state is None:
                    is_done[source] = False
                    stack.append((source, iter(sources(source))))
                    break
                if not state:
                    raise Unsplittable("its graph has a cycle")
            else:
                item = stack.pop()[0]
                is_done[item] = True
                result.append(item)
    return result


def _sources_in_this_turn(node: Node) -> list[Node]:
    found = nodes.sources(node)
    if node.type in nodes.MERGES:
        return [source for source in found if source.type not in NEXTS]
    return found


def ordered(ends: Iterable[Node]) -> list[Node]:
    """The ends and their ancestors, each after its sources, and otherwise as the script built them.

    It also points each node at whatever has replaced its inputs.
    """
    found = dict.fromkeys(ends)
    stack = list(found)
    while stack:
        node = stack.pop()
        for given in node.inputs:
            if given.node.replaced_by is not None:
                node.inputs = list(map(nodes.current, node.inputs))
                break
        for source in nodes.sources(node):
            if source not in found:
                found[source] = None
                stack.append(source)
    return _after_their_sources(sorted(found, key=lambda n: n.serial), _sources_in_this_turn)


def frames_of_member(node: Node) -> tuple[str, ...]:
    """The loops that it is a part of. An Exit is a part of the loop that it leaves."""
    return node.inputs[0].node.scope.frames if node.type in EXITS else node.scope.frames


def _with_loops_together(order: Sequence[Node]) -> list[Node]:
    """Each loop comes after all that it reads, with nothing in between, and its Exits last."""
    members: dict[tuple[str, ...], list[Node]] = collections.defaultdict(list)
    for node in order:
        members[frames_of_member(node)].append(node)
        if node.type in EXITS:
            members[node.scope.frames].append(node)

    def sources(item: Any) -> list[Any]:
        """A loop stands for itself by its frames, once all its nodes are in the order."""
        if isinstance(item, Node):
            return (
                _sources_in_this_turn(item) if item.type not in EXITS else [frames_of_member(item)]
            )
        inside = [n for n in members[item] if n.scope.frames == item]
        enters = [node for node in inside if node.type in nodes.ENTERS]
        return [source for node in enters for source in nodes.sources(node)] + inside

    result = []
    for item in _after_their_sources(members[()], sources):
        if not isinstance(item, Node):
            result += [node for node in members[item] if node.scope.frames != item]
        elif item.type not in EXITS:
            result.append(item)
    if len(result) != len(order):
        raise Unsplittable("it has a loop with no result")
    return result


def units(order: Sequence[Node]) -> list[list[Node]]:
    """Cuts the order into outermost loops, and single nodes that are in none."""
    result: list[list[Node]] = []
    loop = None
    for node in order:
        frames = frames_of_member(node)
        if frames and frames[0] == loop:
            result[-1].append(node)
        else:
            result.append([node])
            loop = frames[0] if frames else None
    return result


def with_writes_last(order: Sequence[Node], writes: set[Node]) -> list[Node]:
    """Each loop stays in one piece, and a write comes after all that does not depend on one."""
    if any(node.type in EXITS for node in order):
        order = _with_loops_together(order)
    stages: dict[Node, int] = {}  # Odd for a write, and even for what follows one.
    for unit in units(order):
        stage = 0
        if stages:
            stage = max([stages.get(s, 0) for node in unit for s in nodes.sources(node)], default=0)
        if stage % 2 == 1:  # It follows a write.
            stage += 1
        if not writes.isdisjoint(unit):
            stage += 1
        if stage:
            stages.update(dict.fromkeys(unit, stage))
    return sorted(order, key=lambda node: stages.get(node, 0))
