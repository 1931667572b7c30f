"""Finds the part of a step that takes its input: iterators, queues, parsing.

The chief runs that part first, in the script's own graph. It then knows the shapes before any
other worker is asked, and they never hear of the end of the data.
"""

from __future__ import annotations

import collections
import functools
from typing import Mapping, Sequence

from graphsync.analysis.ancestry import VARIABLES
from graphsync.compat import Operation, Tensor, tf
from graphsync.partition.definitions import is_fetchable, is_number
from graphsync.partition.step import functions, nodes, roles, scopes
from graphsync.partition.step.handles import CONTAINER_PREFIXES
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out, Unsplittable


def _takes_input(node: Node) -> bool:
    """Whether a node that depends on no weights takes data from an input pipeline."""
    if node.type in functions.INLINERS:
        return any(given.dtype == tf.resource for given in node.inputs)
    if node.type in roles.ONLY_TALK or node.type.startswith(CONTAINER_PREFIXES):
        return False
    if roles.has_state(node):
        is_own = node.type in VARIABLES or roles.is_handle(node) or roles.is_random(node)
        return not is_own and node.type != "ReadVariableOp"
    if node.type in nodes.FLOW or not any(map(is_number, node.dtypes)):
        return False
    return any(given.dtype == tf.string for given in node.inputs)


def _is_setting(variable: Node) -> bool:
    """Whether a cond may choose the data by this variable: a step counter or `is_training`."""
    dtype, shape = variable.attr("dtype"), variable.attr("shape")
    return (dtype.is_integer or dtype.is_bool) and not shape.dim


def _of_the_model(order: Sequence[Node], readers: Mapping[Node, Sequence[Node]]) -> set[Node]:
    """The nodes that depend on weights, or on the update of any variable."""
    starts = []
    for variable in order:
        if variable.type in VARIABLES and not _is_setting(variable):
            starts.append(variable)
        elif variable.type in VARIABLES:
            for reader in readers[variable]:
                if reader.type not in ("Identity", "ReadVariableOp") and (
                    reader.type in nodes.FLOW or not roles.may_be_repeated(reader)
                ):
                    starts.append(reader)
    return nodes.reachable(starts, readers.__getitem__)


def find(order: Sequence[Node]) -> set[Node]:
    """The nodes that run only as a part of the input. Their other ancestors can be run again."""
    by_definition = {node.definition: node for node in order}
    wanted = {definition for definition, node in by_definition.items() if _takes_input(node)}
    if not wanted:
        return set()
    scopes.assign(order)
    readers: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in order:
        for source in nodes.sources(node):
            readers[source].append(node)
    model = _of_the_model(order, readers)

    def up_to_the_top_level(node: Node) -> list[Node]:
        if node.type in functions.CONTROL_FLOW:  # TensorFlow ignores a feed of its own outputs.
            return [reader for reader in readers[node] if reader.inputs]
        is_inside = node.scope is not TOP_LEVEL or node.type in nodes.SWITCHES
        return readers[node] if is_inside else []

    def readers_among(wanted: set[Node], node: Node) -> list[Node]:
        return [reader for reader in readers[node] if reader in wanted]

    def with_conds_and_loops(roots: set[Node]) -> set[Node]:
        """A Session fetches only what is outside of those, so each goes along as a whole."""
        while True:
            early = nodes.reachable(roots)
            starts = [n for n in early if n in roots or (roles.has_state(n) and _is_taken(n))]
            moved = nodes.reachable(starts, functools.partial(readers_among, early))
            moved = nodes.reachable(moved, up_to_the_top_level)
            if moved <= early:
                return moved
            roots = moved

    roots = {node for node in order if node.definition in wanted and node not in model}
    outside = {node for node in roots if node.scope is TOP_LEVEL}
    for chosen in (roots, outside):
        moved = with_conds_and_loops(chosen)
        if moved.isdisjoint(model):
            return moved
    raise Unsplittable(
        "its input is part of a cond or a loop of the model", min(moved, key=_serial)
    )


def _serial(node: Node) -> int:
    return node.serial


def _is_taken(node: Node) -> bool:
    """Whether an op with state must not run a second time, once the input has run it."""
    return not (roles.is_handle(node) or node.type in (*VARIABLES, "ReadVariableOp"))


def tensor_of(given: Out) -> Tensor:
    """The script's tensor, for an output of the input that the rest of the step reads."""
    node = given.node
    if not is_fetchable(given.dtype) or not node.is_in_script or given.port >= len(node.tensors):
        raise Unsplittable(f"its input hands on what cannot be fetched, by {node.type}", node)
    return node.tensors[given.port]


def refuse_shared_resources(moved: set[Node], rest: Sequence[Node]) -> None:
    """The input would wait for ever for a queue that the same run fills."""

    def handles(node: Node) -> list[Node]:
        if node.type.startswith(roles.ONLY_LOOK_UP):
            return []
        return [given.node for given in node.inputs if roles.is_handle(given.node)]

    used = {handle for node in moved if not roles.may_be_repeated(node) for handle in handles(node)}
    for node in rest:
        if used.intersection(handles(node)):
            raise Unsplittable("it uses a queue or an iterator of its own input", node)


def cut(ends: Sequence[Tensor | Operation], fed: Sequence[Tensor], moved: set[Node]) -> list[str]:
    """The tensors to feed to the script's graph, so that it runs the step and takes no batch."""
    taken = {node.op: node for node in moved if not roles.may_be_repeated(node)}
    names = {
        tensor.name
        for node in moved
        if node.scope is TOP_LEVEL and node.is_in_script
        if node.type not in (*nodes.SWITCHES, *functions.CONTROL_FLOW)
        for tensor in node.tensors
        if is_fetchable(tensor.dtype)
    }
    given = {tensor.name for tensor in fed}
    found: set[str] = set()
    seen: set[Operation] = set()
    stack = [end for end in ends if not (isinstance(end, tf.Operation) and end in taken)]
    while stack:
        end = stack.pop()
        if not isinstance(end, Operation):
            if end.name in names:
                found.add(end.name)
            elif end.name not in given:
                stack.append(end.op)
        elif end in taken:
            raise Unsplittable("it waits for an op of its input", taken[end])
        elif end not in seen:
            seen.add(end)
            stack += [*end.inputs, *end.control_inputs]
    return sorted(found)
