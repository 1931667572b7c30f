"""Estimates the floating-point operations of a step, and how many of them are split."""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple, Sequence

from graphsync.compat import Operation
from graphsync.partition import inference, nodes, roles, sizes, values
from graphsync.partition.layouts import CHIEF
from graphsync.partition.nodes import Node
from graphsync.partition.propagation import is_seeded
from graphsync.partition.rewrites import SUM_TO_SHAPE
from graphsync.partition.rules import RULES, Axes

_TURNS = 16  # Of a loop.
_FREE = {*nodes.FLOW, *nodes.IDENTITIES, *roles.VARIABLES, nodes.INPUT}
_FREE |= {"Const", "Reshape", "ExpandDims", "Squeeze", "ReadVariableOp"}


class Work(NamedTuple):
    share: float  # Of all operations, those that are split.
    heavy_share: float  # Likewise among those of matrix products and convolutions.
    obstacles: list[tuple[str, Operation]]  # What needs whole tensors, the largest first.


def _count(dims: Sequence[sizes.Size] | None, sample: Mapping[str, int]) -> int:
    return sizes.estimate(sizes.product(dims or ()), sample)


def _heavy_operations(node: Node, axes: Axes | None, sample: Mapping[str, int]) -> int:
    if "MatMul" in node.type or node.type == "Einsum":
        dims = inference.label_sizes(node, axes).values() if axes else node.dims[0]
        return 2 * _count(list(dims or ()), sample)
    if "Conv" not in node.type or len(node.inputs) < 2:
        return 0
    kernel = node.dims[0] if "BackpropFilter" in node.type else node.inputs[1].dims
    result = node.inputs[2].dims if "Backprop" in node.type else node.dims[0]
    each = (kernel or [])[: -2 if "Depthwise" in node.type else -1]
    return 2 * _count(result, sample) * _count(each, sample)


def estimate(
    order: Sequence[Node], axes: Mapping[Node, Axes | None], sample: Mapping[str, int]
) -> Work:
    totals: dict[tuple[bool, bool], int] = collections.Counter()
    obstacles: dict[tuple[str, Operation], int] = collections.Counter()
    for node in order:
        if node.type in values.READ_THE_SHAPE or node.type == nodes.INPUT:
            continue
        turns = _TURNS ** len(node.frames)
        for given, layout in zip(node.inputs, node.choice.inputs):
            is_moved = given.layout.is_split and not layout.matches(given.layout)
            if is_moved and given.node.type != nodes.INPUT and given.dtype.is_floating:
                obstacles[_reason(node), node.op] += turns * _count(given.dims, sample)
        if node.role == roles.DRAW and node.choice.outputs[0] == CHIEF and is_seeded(node):
            reason = "the chief draws the seeded random numbers"
            obstacles[reason, node.op] += turns * _count(node.dims[0], sample)
        if node.type not in _FREE and node.role != roles.CONTAINER:
            is_split = any(each.is_split for each in [*node.choice.inputs, *node.choice.outputs])
            heavy = _heavy_operations(node, axes.get(node), sample)
            floats = [t.dims for t in [*node.inputs, *node.outputs] if t.dtype.is_floating]
            if node.type in ("GatherV2", "ResourceGather") or "Sparse" in node.type:
                floats = floats[-1:]
            light = max((_count(dims, sample) for dims in floats), default=0)
            totals[is_split, bool(heavy)] += turns * (heavy or light)
    split, heavy = (
        totals[True, True] + totals[True, False],
        totals[True, True] + totals[False, True],
    )
    share = split / max(1, sum(totals.values()))
    largest = sorted(obstacles, key=lambda each: -obstacles[each])
    return Work(share, totals[True, True] / heavy if heavy else share, largest)


def _reason(node: Node) -> str:
    if node.type == SUM_TO_SHAPE:
        return "a broadcast has sizes that only the data tells"
    if node.role == roles.ON_CHIEF:
        return f"{node.type} runs on the chief"
    if node.role == roles.WRITE:
        return f"{node.type} needs every worker's rows"
    return f"{node.type} mixes the rows" if node.type in RULES else f"{node.type} has no rule"
