"""Matrix products. A split inner axis gives partial sums, as in a weight's gradient."""

from __future__ import annotations

from typing import Any

from graphsync.partition.nodes import Node
from graphsync.partition.rules.table import Axes, broadcast, rule


@rule("MatMul")
def matmul(op: Node) -> Axes:
    first = "ki" if op.attr("transpose_a") else "ik"
    second = "jk" if op.attr("transpose_b") else "kj"
    return Axes([list(first), list(second)], [list("ij")])


@rule("BatchMatMul BatchMatMulV2")
def batch_matmul(op: Node) -> Axes:
    rank = max(given.rank for given in op.inputs) - 2
    first, second = (broadcast(given.dims[:-2], rank) for given in op.inputs)
    first += "ki" if op.attr("adj_x") else "ik"
    second += "jk" if op.attr("adj_y") else "kj"
    return Axes([first, second], [[*range(rank), "i", "j"]])


@rule("Einsum")
def einsum(op: Node) -> Axes:
    given, result = op.attr("equation").decode().split("->")
    terms = given.split(",")
    unnamed = [each.rank - len(term.replace("...", "")) for each, term in zip(op.inputs, terms)]

    def labelled(term: str, dims: Any) -> list[Any]:
        before, _, after = term.partition("...")
        middle = dims[len(before) : len(dims) - len(after)]
        return [*before, *broadcast(middle, max(unnamed)), *after]

    inputs = [labelled(term, each.dims) for each, term in zip(op.inputs, terms)]
    before, dots, after = result.partition("...")
    output = [*before, *range(max(unnamed) if dots else 0), *after]
    diagonals = [label for each in [*inputs, output] for label in each if each.count(label) > 1]
    return Axes(inputs, [output], diagonals)
