"""How a tensor's value is spread over the workers."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence


class Layout(NamedTuple):
    kind: str
    axis: int = 0
    # A split axis is [outer, rows, inner] merged into one, and each worker has a run of the rows.
    # One of the two may be None, and then follows from the size of the axis.
    outer: int | None = 1
    inner: int | None = None
    op: str = "sum"  # What combines the workers' parts of a partial tensor.

    @property
    def is_split(self) -> bool:
        return self.kind == "split"

    @property
    def is_partial(self) -> bool:
        return self.kind == "partial"

    def along(self, axis: int) -> Layout:
        return Layout("split", axis, self.outer, self.inner)

    def local_sizes(self, rank: int) -> Layout:
        """For a vector with the shape of a tensor in this layout: the shape of a worker's part."""
        return Layout("local sizes", self.axis, rank)

    def matches(self, other: Layout) -> bool:
        """For two tensors that are equally long on the split axis."""
        if not (self.is_split and other.is_split):
            return self == other
        pairs = [(self.outer, other.outer), (self.inner, other.inner)]
        return self.axis == other.axis and any(a == b and a is not None for a, b in pairs)


REPLICATED = Layout("replicated")
CHIEF = Layout("chief")  # No other worker has it.
PARTIAL = Layout("partial")
SPLIT = Layout("split")
SHARE = Layout("share")  # Of the elements, as a vector. Only a sharded update takes it.


class Choice(NamedTuple):
    """How one op runs: the layouts that it needs, and those that it gives."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    attrs: Any = None  # Those that differ from the whole op's.
    is_mean: bool = False  # Each worker's result is weighted by its share of the rows.


def bounds(rows: int, rank: int, size: int) -> tuple[int, int]:
    """The chief gets the shortest run, as it has more to do."""
    return rows * rank // size, rows * (rank + 1) // size
