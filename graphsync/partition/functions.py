"""Inlines function calls, and turns v2 control flow into the Switches and Merges of v1."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync import compat
from graphsync.compat import tf
from graphsync.partition.nodes import Node, Out, Unsplittable, copy_op, current


def inline(nodes: Sequence[Node]) -> None:
    waiting = [node for node in nodes if node.type in INLINERS]
    while waiting:
        node, added = waiting.pop(), []  # type: tuple[Node, list[Node]]
        node.inputs = list(map(current, node.inputs))
        node.replace(INLINERS[node.type](node, added))
        waiting += [each for each in added if each.type in INLINERS]


def _after(node: Node, value: Out, controls: Sequence[Node]) -> Out:
    result = node.add("Identity", [value])
    result.controls = list(controls)
    return Out(result)


def _graph(node: Node, attr: str) -> Any:
    return compat.function_graph(node.op.graph, node.attr(attr).name)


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
    given = {tensor.op: argument for tensor, argument in zip(graph.inputs, arguments)}
    ops = [op for op in graph.get_operations() if op not in given]
    copies = {op: copy_op(op, f"{node.name}/{attr}/") for op in ops}

    def find(tensor: Any) -> Out:
        return given.get(tensor.op) or Out(copies[tensor.op], tensor.value_index)

    steady = set(invariants)
    for op, copy in copies.items():
        copy.inputs = list(map(find, op.inputs))
        copy.controls = [copies.get(c) or pivot for c in op.control_inputs]
        is_free = all(each in steady or each.node.type == "Const" for each in copy.inputs)
        if op.type in INLINERS or (is_free and op.type != "Const"):
            copy.controls.append(pivot)
    added += copies.values()
    effects = [pivot, *(copies[op] for op in graph.control_outputs if op in copies)]
    return [_after(node, find(tensor), effects) for tensor in graph.outputs] or [
        _after(node, node.constant(0), effects)
    ]


def _call(node: Node, added: list[Node]) -> list[Out]:
    pivot = node.add("NoOp", [], [])
    arguments = [_after(node, given, node.controls) for given in node.inputs]
    pivot.controls = node.controls + [argument.node for argument in arguments]
    return _body(node, "f", arguments, pivot, added)


def _switch(node: Node, value: Out, predicate: Out) -> Node:
    dtype = value.dtype.base_dtype
    return node.add("Switch", [value, predicate], [dtype, dtype], T=dtype)


def _merge(node: Node, values: Sequence[Out]) -> Node:
    dtype = values[0].dtype.base_dtype
    return node.add("Merge", values, [dtype, tf.int32], T=dtype, N=2)


def _as_predicate(node: Node, value: Out, shape: Any) -> Out:
    if value.dtype.base_dtype != tf.bool or shape.ndims not in (0, None):
        raise Unsplittable("a condition is no boolean scalar", node)
    return value


def _if(node: Node, added: list[Node]) -> list[Out]:
    predicate = _as_predicate(node, node.inputs[0], node.op.inputs[0].shape)
    predicate = _after(node, predicate, node.controls)
    pivots, *switches = (_switch(node, given, predicate) for given in [predicate, *node.inputs[1:]])
    branches = [
        _body(
            node,
            attr,
            [Out(switch, port) for switch in switches],
            node.add("Identity", [Out(pivots, port)]),
            added,
        )
        for port, attr in enumerate(["else_branch", "then_branch"])
    ]
    return [Out(_merge(node, pair)) for pair in zip(*branches)]


def _is_invariant(argument: Any, result: Any) -> bool:
    while result.op.type == "Identity":
        result = result.op.inputs[0]
    return result is argument


def _while(node: Node, added: list[Node]) -> list[Out]:
    body = _graph(node, "body")
    turns = node.attr("parallel_iterations", 10)
    inside, merges, invariants = [], {}, []
    for place, (given, *ends) in enumerate(zip(node.inputs, body.inputs, body.outputs)):
        is_constant = place > 0 and _is_invariant(*ends)
        enter = node.add(
            "Enter",
            [given],
            frame_name=node.name,
            is_constant=is_constant,
            parallel_iterations=turns,
        )
        enter.controls = list(node.controls)
        if is_constant:
            invariants.append(Out(enter))
        else:
            merges[place] = _merge(node, [Out(enter)] * 2)
        inside.append(Out(merges.get(place, enter)))
    (goes_on,) = _body(node, "cond", inside, merges[0], added, invariants)
    goes_on = _as_predicate(node, goes_on, _graph(node, "cond").outputs[0].shape)
    predicate = Out(node.add("LoopCond", [goes_on], [tf.bool]))
    results = list(node.inputs)
    for place, merge in merges.items():
        switch = _switch(node, Out(merge), predicate)
        inside[place] = Out(node.add("Identity", [Out(switch, 1)]))
        results[place] = Out(node.add("Exit", [Out(switch, 0)]))
        results[place].node.shapes = [node.shapes[place]]
    turned = _body(node, "body", inside, inside[0].node, added, invariants)
    for place, merge in merges.items():
        merge.inputs[1] = Out(node.add("NextIteration", [turned[place]]))
    return results


INLINERS = {
    "PartitionedCall": _call,
    "StatefulPartitionedCall": _call,
    "If": _if,
    "StatelessIf": _if,
    "While": _while,
    "StatelessWhile": _while,
}
