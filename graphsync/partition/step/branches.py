"""Takes out the conds whose way is known, as by a fed `is_training`."""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from graphsync.compat import tf
from graphsync.partition.step import nodes, ordering, roles, scopes
from graphsync.partition.step.nodes import ENTERS, MERGES, NEXTS, SWITCHES, Node, Out, Unsplittable

_KEEP_THE_VALUE = ("Identity", "PlaceholderWithDefault", "Squeeze", "Cast", *ENTERS, *SWITCHES)


def prune(order: Sequence[Node], ends: Sequence[Node], flags: Mapping[Node, bool]) -> list[Node]:
    """Bypasses those conds. Returns the nodes that must be run besides the `ends`.

    TensorFlow runs an op outside a cond even if only the branch that is not taken uses it. That
    shows if the op changes anything, so such an op stays.
    """
    known = _known_predicates(order, flags)
    gone, live_ports = _follow(order, known)
    _refuse_what_grappler_may_drop(order, ends, known, gone)
    if not live_ports:
        return []
    if gone.intersection(ends):
        raise Unsplittable("it asks for a branch that is not taken")
    scopes.assign(order)
    for node, port in live_ports.items():
        _bypass(node, port)
    left = ordering.ordered(ends)
    for node in left:
        if node.type == "OptionalGetValue":  # How a v2 cond hands values to its gradient.
            wrapped = nodes.current(node.inputs[0]).node
            while wrapped.type == "Identity":
                wrapped = nodes.current(wrapped.inputs[0]).node
            if wrapped.type == "OptionalFromValue":
                node.replace(wrapped.inputs)
    needed = set(ordering.ordered(ends)) | gone
    kept = [node for node in order if node not in needed and roles.shows_when_run(node)]
    loops = {frame for node in kept for frame in node.scope.frames}
    exits = [
        n for n in order if n.type in nodes.EXITS and ordering.frames_of_member(n)[-1] in loops
    ]
    return kept + [node for node in exits if node not in gone]


def _known_predicates(order: Sequence[Node], flags: Mapping[Node, bool]) -> dict[Node, bool]:
    known = dict(flags)
    for node in order:
        if node.type == "Const":
            if node.dtypes[0] == tf.bool and not node.attr("value").tensor_shape.dim:
                known[node] = bool(tf.make_ndarray(node.attr("value")))
        elif node.inputs and node.inputs[0].node in known and node.dtypes[:1] == (tf.bool,):
            if node.type == "LogicalNot":
                known[node] = not known[node.inputs[0].node]
            elif node.type in _KEEP_THE_VALUE and (
                node.type not in ENTERS or nodes.is_invariant(node)
            ):
                known[node] = known[node.inputs[0].node]
    return known


def _follow(order: Sequence[Node], known: Mapping[Node, bool]) -> tuple[set[Node], dict[Node, int]]:
    """The nodes that never run; and for each Switch or Merge with only one way, that way's port."""
    dead: set[Out] = set()
    gone: set[Node] = set()
    live_ports: dict[Node, int] = {}
    for node in order:
        given = [each for each in node.inputs if each.node.type not in NEXTS]
        lost = [each in dead or each.node in gone for each in given]
        if node.type in MERGES:
            is_dead = all(lost)
        else:
            is_dead = any(lost) or nodes.is_dead_by_controls(node, gone.__contains__)
        if is_dead:
            gone.add(node)
        elif node.type in SWITCHES and given[1].node in known:
            live_ports[node] = int(known[given[1].node])
            dead.add(Out(node, 1 - live_ports[node]))
        elif node.type in MERGES and len(lost) > 1 and lost.count(False) == 1:
            live_ports[node] = lost.index(False)
    return gone, live_ports


def _refuse_what_grappler_may_drop(
    order: Sequence[Node], ends: Sequence[Node], known: Mapping[Node, bool], gone: set[Node]
) -> None:
    """Refuses a step whose effects depend on whether Grappler runs.

    Grappler takes some conds with constant predicates out, with all that only they use.
    """
    constants: set[Node] = set()
    for node in order:
        is_source = node.type in (nodes.INPUT, "PlaceholderWithDefault", *roles.VARIABLES)
        if node.type in roles.READ_THE_SHAPE or (
            not is_source
            and not nodes.is_loop_merge(node)
            and not roles.has_state(node)
            and all(given.node in constants for given in node.inputs)
        ):
            constants.add(node)
    ways: dict[tuple[Out, Out], set[int]] = collections.defaultdict(set)
    for node in order:
        for given in node.inputs:
            if given.node.type in SWITCHES and given.node.inputs[1].node in constants:
                ways[given.node.inputs[0], scopes.predicate_of(given.node)].add(given.port)
    if not ways:
        return

    def sure_sources(node: Node) -> list[Node]:
        if node.type in SWITCHES and node.inputs[1].node in constants:
            predicate = node.inputs[1].node
            possible = {int(known[predicate])} if predicate in known else {0, 1}
            if not possible <= ways[node.inputs[0], scopes.predicate_of(node)]:
                return [predicate, *node.controls]
        return nodes.sources(node)

    sure = nodes.reachable(ends, sure_sources) | gone
    for node in order:
        if node not in sure and roles.shows_when_run(node):
            reason = f"only Grappler knows if {node.type} runs, for a constant cond may not use it"
            raise Unsplittable(reason, node)


def _bypass(node: Node, port: int) -> None:
    is_switch = node.type in SWITCHES
    op_type = "RefIdentity" if node.type.startswith("Ref") else "Identity"
    passed = node.add(op_type, node.inputs[0 if is_switch else port])
    passed.controls, passed.is_in_function = list(node.controls), node.is_in_function
    passed.tensors = node.tensors[port:][:1] if is_switch else node.tensors[:1]
    if is_switch:  # In a loop, the predicate may be all that ties it to a turn.
        passed.controls.append(node.inputs[1].node)
        node.replace([Out(passed), Out(passed)])
    else:
        index = node.constant(port)
        index.node.controls = [passed]
        node.replace([Out(passed), index], [passed])
