"""Guesses the sizes that cannot be proven, so that memory can be estimated.

Nothing that decides a result relies on a guess.
"""

from __future__ import annotations

import functools
from typing import Sequence

from graphsync.analysis import op_types
from graphsync.partition import sizes
from graphsync.partition.rules.composites import DISTINCT
from graphsync.partition.rules.op import Fact
from graphsync.partition.sizes import Guess, Lengths, Size
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.step import Step

FIND_DISTINCT = ("Unique", DISTINCT)
_PASS_IDS_ON = ("Identity", "Reshape", "Cast", "Squeeze", "ExpandDims", *FIND_DISTINCT)


def like(size: Size, divisor: Size = 1) -> Guess:
    return lambda lengths: -(-lengths.of(size) // max(1, lengths.of(divisor)))


def of_axis(node: Node, inputs: Sequence[Fact], dims: Sequence[Size | None], axis: int) -> Guess:
    """A guess for one of the unknown `dims` of an output."""
    first = inputs[0].dims if inputs else None
    strides = node.attr("strides")
    if strides and first is not None and len(first) == len(dims) == len(strides):
        return like(first[axis], strides[axis])
    if node.type.startswith("Resize") and axis in (1, 2) and len(inputs[-1].value or ()) == 2:
        return like((inputs[-1].value or ())[axis - 1])
    return functools.partial(_from_largest_input, inputs, dims, axis)


def _from_largest_input(
    inputs: Sequence[Fact], dims: Sequence[Size | None], axis: int, lengths: Lengths
) -> int:
    """The largest input's length on that axis if it has the same rank, or else as many elements."""
    shapes = [fact.dims for fact in inputs if fact.dims]
    if not shapes:
        return sizes.USUAL_SIZE
    largest = max(shapes, key=lengths.product)
    if len(largest) == len(dims):
        return lengths.of(largest[axis])
    known = [size for size in dims if size is not None]
    left = lengths.product(largest) / max(1, lengths.product(known))
    return max(1, round(left ** (1 / (len(dims) - len(known)))))


def lookups_of(ids: Out, step: Step) -> list[Node]:
    """The gathers that take these ids, in this or another shape."""
    found, seen, pending = [], set(), [ids]
    while pending:
        tensor = pending.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        if tensor.node.type == "ConcatV2":  # The ids of a table that is read several times.
            pending += tensor.node.inputs[:-1]
        elif tensor.node.type in _PASS_IDS_ON and tensor.port == 0:
            pending.append(tensor.node.inputs[0])
        for reader, place in step.readers.get(tensor, ()):
            if reader.type in op_types.LOOKUPS and place == 1:
                found.append(reader)
            elif reader.type in _PASS_IDS_ON and place == 0:
                pending.append(Out(reader))
    return found


def of_element(inputs: Sequence[Fact]) -> Guess | None:
    """A guess for an element of a small vector of sizes: the largest that it is computed from."""
    given = [size for fact in inputs for size in fact.value or ()]
    if not given:
        return None
    return lambda lengths: max(map(lengths.of, given))
