"""Estimates the operations of a program, and what its changes of layout cost."""

from __future__ import annotations

import collections
import enum
from typing import TYPE_CHECKING, NamedTuple, Sequence

from graphsync.compat import tf
from graphsync.partition import layouts, rules, sizes
from graphsync.partition.inference import containers
from graphsync.partition.layouts import REPLICATED, Layout, Partial, Split
from graphsync.partition.program import Compute, Program, Relayout
from graphsync.partition.rules.composites import SUM_TO_SHAPE
from graphsync.partition.rules.op import Fact
from graphsync.partition.step import nodes, roles
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.roles import Role

if TYPE_CHECKING:
    from graphsync.partition.candidates import Candidate
    from graphsync.partition.inference.facts import NodeFacts

_TURNS = 16  # Of a loop.
# For choosing among candidates, in the time of one operation. Sums travel together.
_PER_BYTE, _PER_GATHER, _PER_SUM = 16, 2_000_000, 200_000
_ALIASES = {*nodes.FLOW, *nodes.IDENTITIES, "Reshape", "ExpandDims", "Squeeze", "ReadVariableOp"}
_FREE = {*_ALIASES, *roles.VARIABLES, *roles.READ_THE_SHAPE, nodes.INPUT, "Const", "NoOp"}


class Cause(enum.Enum):
    """Why an op needs whole tensors."""

    NO_RULE = "{} has no rule"
    MIXES_ROWS = "{} mixes the rows"
    UNKNOWN_SIZES = "{} has sizes that only the data tells"
    ON_CHIEF = "{} runs on the chief"
    WRITE = "{} needs every worker's rows"
    SEEDED = "the chief draws the seeded random numbers"
    BRANCHES = "the rows lie differently in the branches of a cond or the turns of a loop"


class Cost(NamedTuple):
    operations: int  # Floating-point operations of the whole step.
    split_operations: int  # Those of which each worker does only its share.
    products: int  # Likewise for matrix products and convolutions alone.
    split_products: int
    obstacles: Sequence[tuple[Cause, Node]]  # What needs whole tensors, the largest first.

    @property
    def share(self) -> float:
        return self.split_operations / max(1, self.operations)

    @property
    def product_share(self) -> float:
        return self.split_products / self.products if self.products else self.share


def _elements(fact: Fact) -> int:
    count = 1
    for size in fact.dims or ():
        count *= sizes.estimate(size)
    return abs(count)


def bytes_of(fact: Fact, dtype: tf.DType) -> int:
    dtype = dtype.base_dtype
    return 0 if dtype in (tf.resource, tf.variant, tf.string) else _elements(fact) * dtype.size


def _operations(node: Node, own: NodeFacts) -> tuple[int, bool]:
    """An op's count of operations, and whether they are those of a product.

    Other ops do one for each float that they handle.
    """
    if own.factors is not None and own.factors.operations:
        return sizes.estimate(own.factors.operations), True
    if node.type in _FREE or node.role is Role.CONTAINER:
        return 0, False
    dtypes = [*(given.dtype for given in node.inputs), *node.dtypes]
    floats = [f for f, dtype in zip([*own.inputs, *own.outputs], dtypes) if dtype.is_floating]
    if "Gather" in node.type or "Sparse" in node.type or "Scatter" in node.type:
        floats = floats[-1:]  # They touch only a part of their table.
    return max(map(_elements, floats), default=0), False


def _moving(nbytes: int, layout: Layout) -> int:
    """The time that it takes to make a tensor whole."""
    if isinstance(layout, Partial) and layout != layouts.JOIN:
        return _PER_SUM + 2 * _PER_BYTE * nbytes
    return 0 if layout is REPLICATED else _PER_GATHER + _PER_BYTE * nbytes


def of_candidate(
    node: Node, own: NodeFacts, candidate: Candidate, present: Sequence[Layout]
) -> int:
    """The time of an op and of the collectives that it calls for, on two workers."""
    total = _operations(node, own)[0]
    if candidate.is_split:
        total //= 2
    for given, fact, layout, wanted in zip(node.inputs, own.inputs, present, candidate.inputs):
        if layout != wanted:
            total += _moving(bytes_of(fact, given.dtype), layout)
    for dtype, fact, layout in zip(node.dtypes, own.outputs, candidate.outputs):
        if isinstance(layout, Partial) and layout != layouts.PRIVATE:
            total += _moving(bytes_of(fact, dtype), layout)
    return total


def of_program(program: Program) -> Cost:
    facts = program.facts
    work: dict[tuple[bool, bool], int] = collections.Counter()  # By: is a product, is split.
    gathered: dict[Out, tuple[Layout, int]] = {}
    obstacles: dict[tuple[Cause, Node], int] = collections.Counter()
    counted: dict[tuple[int, int], tuple[int, bool, bool]] = {}
    for instruction in program.instructions:
        if isinstance(instruction, Compute):
            node, candidate = instruction
            own = facts.nodes[node]
            key = id(own), id(candidate)
            if key not in counted:
                count, is_product = _operations(node, own)
                is_split = candidate.is_split or (is_product and candidate.has_share)
                counted[key] = count, is_product, is_split
            count, is_product, is_split = counted[key]
            work[is_product, is_split] += count * _TURNS ** len(node.scope.frames)
            if node.role is Role.DRAW and not is_split and roles.is_seeded(node):
                obstacles[Cause.SEEDED, node] += 4 * count * _TURNS ** len(node.scope.frames)
            if gathered:
                for given, layout in zip(node.inputs, candidate.inputs):
                    if given in gathered and gathered[given][0] != layout:
                        obstacles[_cause(node, own), node] += gathered[given][1]
        elif isinstance(instruction, Relayout) and isinstance(instruction.source, Split):
            tensor, turns = instruction.tensor, _TURNS ** len(instruction.tensor.node.scope.frames)
            if tensor.dtype.is_floating:
                nbytes = turns * bytes_of(facts.of(tensor), tensor.dtype)
                gathered[tensor] = instruction.source, nbytes
    return Cost(
        sum(work.values()),
        work[True, True] + work[False, True],
        work[True, True] + work[True, False],
        work[True, True],
        sorted(obstacles, key=lambda each: -obstacles[each]),
    )


def _cause(node: Node, own: NodeFacts) -> Cause:
    if node.role in (Role.ON_CHIEF, Role.EFFECT, Role.DRAW):
        return Cause.ON_CHIEF
    if node.role is Role.WRITE:
        return Cause.WRITE
    if node.type in nodes.FLOW or node.type in containers.TYPES - rules.RULES.keys():
        return Cause.BRANCHES
    if node.type not in rules.RULES:
        return Cause.NO_RULE
    is_unknown = own.factors is None or node.type in (SUM_TO_SHAPE, "Reshape")
    return Cause.UNKNOWN_SIZES if is_unknown else Cause.MIXES_ROWS
