"""Takes out the conds whose way is known, as by a fed `is_training`."""

from __future__ import annotations

from typing import Mapping, Sequence

from graphsync.compat import tf
from graphsync.partition import nodes
from graphsync.partition.nodes import ENTERS, MERGES, NEXTS, SWITCHES, Node, Out, Unsplittable

_KEEP_THE_VALUE = ("Identity", "PlaceholderWithDefault", "Squeeze", "Cast", *ENTERS, *SWITCHES)


def prune(ends: Sequence[Node], flags: Mapping[Node, bool]) -> None:
    known, dead, gone = dict(flags), set(), set()  # type: dict[Node, bool], set[Out], set[Node]
    order = nodes.ordered(nodes.ancestors(ends))
    live_ports: dict[Node, int] = {}
    for node in order:
        given = [each for each in node.inputs if each.node.type not in NEXTS]
        lost = [each in dead or each.node in gone for each in given]
        if all(lost) if node.type in MERGES else any(lost) or gone.intersection(node.controls):
            gone.add(node)
            continue
        if node.type in SWITCHES and given[1].node in known:
            live_ports[node] = int(known[given[1].node])
            dead.add(Out(node, 1 - live_ports[node]))
        elif node.type in MERGES and lost.count(False) == 1 < len(lost):
            live_ports[node] = lost.index(False)
        if node.dtypes[:1] == [tf.bool]:
            if node.type == "Const" and node.shapes[0] == []:
                known[node] = bool(nodes.constant_of(node))
            elif given and given[0].node in known and node.type in (*_KEEP_THE_VALUE, "LogicalNot"):
                known[node] = known[given[0].node] != (node.type == "LogicalNot")
    if gone.intersection(ends):
        raise Unsplittable("it asks for a branch that is not taken")
    for node, port in live_ports.items():
        _bypass(node, port)
    for node in nodes.ordered(nodes.ancestors(ends)) if live_ports else ():
        if node.type == "OptionalGetValue":  # How a v2 cond hands values to its gradient.
            wrapped = nodes.current(node.inputs[0]).node
            while wrapped.type == "Identity":
                wrapped = nodes.current(wrapped.inputs[0]).node
            if wrapped.type == "OptionalFromValue":
                node.replace(wrapped.inputs)


def _bypass(node: Node, port: int) -> None:
    is_switch = node.type in SWITCHES
    kind = "RefIdentity" if node.type.startswith("Ref") else "Identity"
    dtype = node.dtypes[0]
    passed = node.add(kind, [node.inputs[0 if is_switch else port]], [dtype], T=dtype.base_dtype)
    passed.controls, passed.shapes = node.controls, node.shapes[:1]
    passed.tensors = node.tensors[port if is_switch else 0 :][:1]
    if is_switch:  # In a loop, the predicate may be all that ties it to a turn.
        passed.controls = [*passed.controls, node.inputs[1].node]
    node.replace([Out(passed), Out(passed) if is_switch else node.constant(port)])
