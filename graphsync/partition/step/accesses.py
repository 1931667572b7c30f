"""Fixes one order for the reads and writes of each variable.

TensorFlow lets them race unless the script has ordered them. Each worker could then take another
order, and their copies would come to differ. A read that races with a write goes first.
"""

from __future__ import annotations

import collections
from typing import Iterator, Sequence

from graphsync.compat import tf
from graphsync.partition.step import nodes
from graphsync.partition.step.handles import Handles
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out
from graphsync.partition.step.roles import Role

# A ref variable's readers see its memory through these, and so any update that comes first.
_ALIASES = frozenset((*nodes.FLOW, *nodes.IDENTITIES, "Reshape", "ExpandDims", "Squeeze"))


def written_by(node: Node, handles: Handles) -> list[Node]:
    """The variables that a node changes. A ref variable may also be the value that is assigned."""
    if node.role is not Role.WRITE:
        return []
    found = [
        handles.variable_of(given)
        for given, arg in zip(node.inputs, node.definition.op_def.input_arg)
        if arg.is_ref or given.dtype == tf.resource
    ]
    return [variable for variable in found if variable is not None]


def find(order: Sequence[Node], handles: Handles) -> Iterator[tuple[Node, Node, bool]]:
    """Each use of a variable that the step changes: the node, the variable, and if it writes."""
    changed = {variable for node in order for variable in written_by(node, handles)}
    seen: dict[Out, Node] = {Out(variable): variable for variable in changed}
    for node in order:
        used = [seen[given] for given in node.inputs if given in seen]
        if node.role is Role.CONTAINER:  # A handle may come out of one.
            used = [each for each in used if each.type != "VarHandleOp"]
            for output in node.outputs:
                if handles.variable_of(output) in changed:
                    seen[output] = handles.variables[handles.find(output)]
        if not used:
            continue
        passes_on = node.type in _ALIASES and (node.inputs[0] in seen or node.type in nodes.MERGES)
        if passes_on or (node.role is Role.WRITE and node.outputs and node.inputs[0] in seen):
            outputs = node.outputs if node.type in nodes.SWITCHES else node.outputs[:1]
            seen.update(dict.fromkeys(outputs, used[0]))
        if node.type not in nodes.FLOW and not (passes_on and node.dtypes[0] == tf.resource):
            written = written_by(node, handles)
            for variable in dict.fromkeys(used):
                yield node, variable, variable in written


def order_of(order: Sequence[Node], handles: Handles) -> dict[Node, tuple[Node, ...]]:
    """The nodes that each access to a variable must wait for, besides its own sources."""
    writes: dict[Node, list[Node]] = collections.defaultdict(list)
    reads: dict[Node, list[Node]] = collections.defaultdict(list)
    after: dict[Node, tuple[Node, ...]] = {}
    for node, variable, is_write in find(order, handles):
        earlier = writes[variable] + reads[variable] if is_write else writes[variable]
        if earlier:
            after[node] = tuple(dict.fromkeys([*after.get(node, ()), *earlier]))
        if not is_write:
            reads[variable].append(node)
        elif node.scope is TOP_LEVEL:
            writes[variable], reads[variable] = [node], []
        else:  # It may not run, so what follows cannot rely on its having waited.
            writes[variable].append(node)
    return after
