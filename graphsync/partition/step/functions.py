"""Inlines function calls, and turns v2 control flow into the Switches and Merges of v1."""

from __future__ import annotations

from typing import Callable, Sequence

from graphsync import compat
from graphsync.compat import Graph, Tensor, tf
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import Node, Out, Unsplittable

MARK = "graphsync_in_"  # In a copy's name, before the attribute that holds its function.


def inline(order: Sequence[Node]) -> None:
    waiting = [node for node in order if node.type in INLINERS]
    while waiting:
        node = waiting.pop()
        added: list[Node] = []
        node.inputs = list(map(nodes.current, node.inputs))
        results = INLINERS[node.type](node, added)
        for result, tensor in zip(results, node.tensors):
            if not result.node.tensors and result.port == 0:
                result.node.tensors, result.node.is_in_function = [tensor], True
        node.replace(results)
        waiting += [each for each in added if each.type in INLINERS]


def _after(node: Node, value: Out, controls: Sequence[Node]) -> Out:
    result = node.add("Identity", value)
    result.controls = list(controls)
    return Out(result)


def _graph(node: Node, attr: str) -> Graph:
    """The graph of the function in that attribute. "branches.1" is the second of a list."""
    name, _, place = attr.partition(".")
    function = node.attr(name)[int(place)] if place else node.attr(name)
    return compat.function_graph(node.op.graph, function.name)


def _body(
    node: Node,
    attr: str,
    arguments: Sequence[Out],
    pivot: Node,
    added: list[Node],
    invariants: Sequence[Out] = (),
) -> list[Out]:
    """A copy of the function, all of which runs only if `pivot` does."""
    graph = _graph(node, attr)
    if len(graph.inputs) != len(arguments):
        raise Unsplittable("a function has changed since it was defined", node)
    given = {tensor.name: argument for tensor, argument in zip(graph.inputs, arguments)}
    reader = nodes.Reader(graph, given, f"{node.name}/{MARK}{attr}/")
    results = [reader.tensor(tensor.name) for tensor in graph.outputs]
    effects = [pivot, *(reader.op(op.name) for op in graph.control_outputs)]
    reader.finish()
    steady, outside = set(invariants), {argument.node for argument in arguments}
    for copy in reader.copies.values():
        copy.is_in_function, copy.serial, copy.colocation = True, node.serial, node.colocation
        copy.controls = [pivot if control in outside else control for control in copy.controls]
        if copy.type in INLINERS or steady.issuperset(copy.inputs):
            copy.controls.append(pivot)
    added += reader.copies.values()
    return [_after(node, result, effects) for result in results or [node.constant(0)]]


def _call(node: Node, added: list[Node]) -> list[Out]:
    pivot = node.add("NoOp")
    arguments = [_after(node, given, node.controls) for given in node.inputs]
    pivot.controls = [*node.controls, *(argument.node for argument in arguments)]
    return _body(node, "f", arguments, pivot, added)


def _as_predicate(node: Node, value: Out, tensor: Tensor) -> Out:
    if value.dtype.base_dtype != tf.bool or tensor.shape.ndims not in (0, None):
        raise Unsplittable("a condition is no boolean scalar", node)
    return value


def _cond(
    node: Node, predicate: Out, arguments: Sequence[Out], branch: Callable[..., list[Out]]
) -> list[Out]:
    """Builds a cond from Switch and Merge nodes.

    `branch` builds one branch, from its number, its arguments and its pivot.
    """
    pivots, *switches = (node.add("Switch", given, predicate) for given in [predicate, *arguments])
    results = [
        branch(
            way, [Out(switch, way) for switch in switches], node.add("Identity", Out(pivots, way))
        )
        for way in (0, 1)
    ]
    return [Out(node.add("Merge", *pair)) for pair in zip(*results)]


def _if(node: Node, added: list[Node]) -> list[Out]:
    def branch(way: int, arguments: Sequence[Out], pivot: Node) -> list[Out]:
        return _body(node, "then_branch" if way else "else_branch", arguments, pivot, added)

    predicate = _as_predicate(node, node.inputs[0], node.op.inputs[0])
    return _cond(node, _after(node, predicate, node.controls), node.inputs[1:], branch)


def _case(node: Node, added: list[Node]) -> list[Out]:
    """A chain of conds. An index that is out of range takes the last branch."""
    last = len(node.attr("branches")) - 1

    def from_branch(number: int, arguments: Sequence[Out], pivot: Node) -> list[Out]:
        def branch(way: int, given: Sequence[Out], inner: Node) -> list[Out]:
            if way:
                return _body(node, f"branches.{number}", given[1:], inner, added)
            return from_branch(number + 1, given, inner)

        if number == last:
            return branch(1, arguments, pivot)
        is_chosen = Out(node.add("Equal", arguments[0], node.constant(number)))
        return _cond(node, is_chosen, arguments, branch)

    index = _after(node, node.inputs[0], node.controls)
    return from_branch(0, [index, *node.inputs[1:]], index.node)


def _is_invariant(argument: Tensor, result: Tensor) -> bool:
    while result.op.type == "Identity" and not result.op.control_inputs:
        result = result.op.inputs[0]
    return result is argument


def _while(node: Node, added: list[Node]) -> list[Out]:
    body = _graph(node, "body")
    frame = {"frame_name": node.name, "parallel_iterations": node.attr("parallel_iterations", 10)}
    inside, merges, invariants = [], {}, []
    for place, (given, *ends) in enumerate(zip(node.inputs, body.inputs, body.outputs)):
        is_constant = place > 0 and _is_invariant(*ends)
        enter = node.add("Enter", given, is_constant=is_constant, **frame)
        enter.controls = list(node.controls)
        if is_constant:
            invariants.append(Out(enter))
        else:
            merges[place] = node.add("Merge", Out(enter), Out(enter))
        inside.append(Out(merges.get(place, enter)))
    (goes_on,) = _body(node, "cond", inside, merges[0], added, invariants)
    goes_on = _as_predicate(node, goes_on, _graph(node, "cond").outputs[0])
    predicate = Out(node.add("LoopCond", goes_on))
    results = [_after(node, given, node.controls) for given in node.inputs]
    for place, merge in merges.items():
        switch = node.add("Switch", Out(merge), predicate)
        inside[place] = Out(node.add("Identity", Out(switch, 1)))
        results[place] = Out(node.add("Exit", Out(switch, 0)))
    turned = _body(node, "body", inside, inside[0].node, added, invariants)
    for place, merge in merges.items():
        merge.inputs = [merge.inputs[0], Out(node.add("NextIteration", turned[place]))]
    return results


CONTROL_FLOW = {
    "If": _if,
    "StatelessIf": _if,
    "Case": _case,
    "StatelessCase": _case,
    "While": _while,
    "StatelessWhile": _while,
}
INLINERS = {"PartitionedCall": _call, "StatefulPartitionedCall": _call, **CONTROL_FLOW}
