"""What a rule says, and the table of them.

A rule labels the factors of an op's axes, as an einsum does: a product is `ik,kj->ij`. It promises
that the op treats the places along a label apart, and fails unless all its axes are equally long.
So the op may be split along any label. An input that lacks that label is then replicated, and an
output that lacks it is partial.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, Hashable, Mapping, NamedTuple, Sequence

from graphsync.partition.rules.op import Op, Unknown
from graphsync.partition.sizes import Size

Label = Hashable
# An entry for each axis: a label, a `Merged`, or None if it is related to no other axis. A string
# has a letter for each label, and a dot for None.
Axes = Sequence[Any]


class Part(NamedTuple):
    """One factor of an axis, which is `outer * size * inner` long. None is an unknown size."""

    label: Label
    size: Size
    outer: Size | None = 1
    inner: Size | None = 1


class Merged(NamedTuple):
    """An axis that has more to it than one label."""

    length: Size | None
    parts: Sequence[Part] = ()


def sized(length: Size | None) -> Merged:
    """An axis of an output that is related to no other, but whose length is known."""
    return Merged(length)


class Sizes(NamedTuple):
    """An input that holds a length or an offset for each of these axes, or else -1."""

    axes: Axes


class Private:
    """Stands for the axes of a tensor that a kernel lays out as it likes, for its gradient."""


class Factors(NamedTuple):
    # Inputs that are None or left out are replicated. Outputs that are None do not depend on any
    # labelled axis.
    inputs: Sequence[Axes | Sizes | type[Private] | None]
    outputs: Sequence[Axes | type[Private] | None]
    whole: Collection[Label] = ()  # Labels that only tell a length, and cannot be split.
    broadcasts: bool = False  # An axis that turns out to be 1 long fits any length.
    reduction: str = "sum"  # What an output has done along a label that it lacks. See `Partial`.
    linear: int = 0  # If so many of the first inputs are partial sums, so is the output.
    # Where a worker cannot just run the op on its own part: by label, a function of a `Worker`
    # and the inputs, which builds its outputs.
    local: Mapping[Label, Callable[..., Any]] = {}
    contiguous: Collection[Label] = ()  # Those of which a worker must have one unbroken run.
    operations: Size = 0  # The floating-point operations, for a product or a convolution.


Rule = Callable[[Op], Factors]
RULES: dict[str, Rule] = {}


def rule(types: str) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        for op_type in types.split():
            if op_type in RULES:
                raise ValueError(f"{op_type} has a rule already")
            RULES[op_type] = function
        return function

    return enter


def entries(axes: Axes) -> list[Any]:
    if isinstance(axes, str):
        return [None if letter == "." else letter for letter in axes]
    return list(axes)


def factors_of(op: Op) -> Factors | None:
    """The op's factors, or None if it has no rule or the rule needs what is not known.

    An exception from a bug in a rule is not caught.
    """
    if op.type not in RULES:
        return None
    try:
        factors = RULES[op.type](op)
    except Unknown:
        return None
    assert len(factors.outputs) == op.output_count, f"the rule of {op.type} miscounts its outputs"
    for axes, given in zip(factors.inputs, op.inputs):
        if isinstance(axes, Sizes):
            if given.value is None or len(given.value) != len(axes.axes):
                return None
        elif isinstance(axes, Sequence) and given.dims is not None and len(given.dims) != len(axes):
            return None  # TensorFlow will refuse it, if it ever runs.
    return factors


def broadcast(dims: Sequence[Size], rank: int) -> list[Any]:
    """The labels of an input that is broadcast to axes 0 to `rank - 1`."""
    return [None if size == 1 else axis for axis, size in enumerate(dims, rank - len(dims))]


def broadcast_result(inputs: Sequence[Axes], rank: int) -> list[Any]:
    """The labels of the result, given those of the inputs."""
    labels = {label for axes in inputs for label in axes}
    return [axis if axis in labels else sized(1) for axis in range(rank)]


def replaced(axes: Axes, axis: int, entry: Any = None) -> list[Any]:
    return [entry if place == axis else each for place, each in enumerate(axes)]
