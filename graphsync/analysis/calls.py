"""Follows tensors into and out of the functions of v2 conds and calls. Loops are not entered."""

from __future__ import annotations

from typing import NamedTuple

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import Graph, Operation, Tensor


class Nested(NamedTuple):
    """A tensor that may lie in a function."""

    tensor: Tensor
    callers: tuple[Operation, ...]  # The conds and calls around it, from the outside in.

    @property
    def outermost(self) -> Operation:
        """The op of the script's graph that computes it."""
        return self.callers[0] if self.callers else self.tensor.op


def functions_of(op: Operation) -> list[Graph]:
    """The branches of a v2 cond, or the body of a call. Other ops have none."""
    if op.type.endswith("If"):
        functions = [op.get_attr("then_branch"), op.get_attr("else_branch")]
    elif op.type.endswith("Case"):
        functions = op.get_attr("branches")
    elif op.type.endswith("PartitionedCall"):
        functions = [op.get_attr("f")]
    else:
        return []
    return [compat.function_graph(op.graph, function.name) for function in functions]


def passed_on(nested: Nested) -> list[Nested]:
    """The tensors across a function's edge whose value this one has: an argument, or results."""
    tensor, callers = nested
    if callers and tensor.op.type == "Placeholder":
        parameters = [parameter.op for parameter in tensor.graph.inputs]
        # Counted from the end, as the first input of a cond is its predicate.
        argument = list(callers[-1].inputs)[parameters.index(tensor.op) - len(parameters)]
        return [Nested(argument, callers[:-1])]
    return [
        Nested(function.outputs[tensor.value_index], (*callers, tensor.op))
        for function in functions_of(tensor.op)
    ]


def variable_of(handle: Nested) -> Operation:
    """The variable that a handle or a reference stands for."""
    op = ancestry.origin(handle.tensor)
    if ancestry.is_write(op):
        return ancestry.written_by(op)
    if handle.callers and op.type == "Placeholder":
        return variable_of(passed_on(Nested(op.outputs[0], handle.callers))[0])
    return op
