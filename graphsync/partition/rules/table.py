"""What a rule says, and the table of them.

A rule labels the axes of an op's inputs and outputs, as an einsum does. The op may be split along
any label. An output that lacks the label is then partial, and an input that lacks it is replicated.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, Hashable, NamedTuple, Optional, Sequence

from graphsync.partition import values
from graphsync.partition.layouts import PARTIAL, REPLICATED, Choice, Layout
from graphsync.partition.nodes import Node, Out
from graphsync.partition.sizes import Size

Labels = Sequence[Optional[Hashable]]  # An axis labelled None is related to no other.


class Sizes(NamedTuple):
    """An input that is a vector with the size of each of these axes."""

    labels: Labels


class Axes(NamedTuple):
    inputs: Sequence[Labels | Sizes | None]  # Those that are left out or None are replicated.
    outputs: Sequence[Labels | None]
    whole: Collection[Hashable] = ()  # Labels that tell a size, and cannot be split.
    sizes: Any = None  # By label, those that no input has.
    op: str = "sum"  # Or "mean", "max" or "min": what an output has done along a label it lacks.
    linear: int = 0  # If so many of the first inputs are partial sums, so is the output.
    attrs: Any = None  # Those that have to change when it is split.

    def choose(self, node: Node, label: Hashable, split: Layout) -> Choice:
        def layout(labels: Any, otherwise: Layout) -> Layout:
            if isinstance(labels, Sizes):
                found = layout(labels.labels, REPLICATED)
                return found.local_sizes(len(labels.labels)) if found.is_split else found
            if labels is None:
                return REPLICATED
            return split.along(list(labels).index(label)) if label in labels else otherwise

        inputs = [layout(labels, REPLICATED) for labels in self.inputs]
        inputs += [REPLICATED] * (len(node.inputs) - len(inputs))
        partial = PARTIAL if self.op == "mean" else PARTIAL._replace(op=self.op)
        outputs = [layout(labels, partial) for labels in self.outputs]
        return Choice(inputs, outputs, self.attrs, self.op == "mean" and partial in outputs)


RULES: dict[str, Callable[[Node], Axes | None]] = {}
# For what no label can say: an op that merges the split axis with others, or takes it apart. They
# are asked first, with the number of rows, if the op's data is split.
MERGING_RULES: dict[str, Callable[[Node, Size], Choice | None]] = {}


def rule(types: str, table: Any = RULES) -> Callable[[Any], Any]:
    def enter(function: Any) -> Any:
        table.update(dict.fromkeys(types.split(), function))
        return function

    return enter


def axes_of(node: Node) -> Axes | None:
    """A rule that needs a rank or an axis which is not known before the step gives up."""
    try:
        return RULES[node.type](node) if node.type in RULES else None
    except (TypeError, IndexError, ZeroDivisionError):
        return None


def labels(tensor: Out) -> list[Any]:
    return list(range(tensor.rank))


def axes(tensor: Out, rank: int) -> list[int]:
    """The value of an input that names axes."""
    return [axis % rank for axis in values.ints(tensor.value)]


def broadcast(dims: Sequence[Size], rank: int) -> list[Any]:
    """The labels of an input that is broadcast to axes 0 to `rank - 1`."""
    return [None if size == 1 else axis for axis, size in enumerate(dims, rank - len(dims))]
