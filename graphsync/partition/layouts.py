"""How a tensor's value is spread over the workers."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

import numpy as np

from graphsync.ops import reducescatter
from graphsync.partition import sizes
from graphsync.partition.sizes import Size
from graphsync.util.arrays import even_bounds


class Whole:
    """The tensor is not cut up. There are two such layouts, `REPLICATED` and `ON_CHIEF`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


class Split(NamedTuple):
    """An axis is `outer * factor * inner` long, and each worker has a run of the middle factor.

    `outer` and `inner` are known before the step begins. One of them may be None, and then follows
    from the length of the axis.
    """

    axis: int
    outer: Size | None
    factor: Size
    inner: Size | None


class Partial(NamedTuple):
    """The value is what `reduction` makes of the workers' tensors."""

    reduction: str  # "sum", "product", "max", "min", or one of the two below.


class Share(NamedTuple):
    """Each worker has some of the elements of a variable of that shape, or of a tensor like it.

    Unlike a `Split` tensor, it is the same for all the parts of a worker's rows.
    """

    shape: tuple[int, ...]
    # For a table: row `i` lies on worker `i % size`, which spreads the low ids, as those are
    # the frequent ones. Otherwise the elements are in one line, and each worker has a run of it.
    by_rows: bool = False

    @property
    def elements(self) -> int:
        return int(np.prod(self.shape))

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of a share."""
        return self.shape[1:] if self.by_rows else ()

    @property
    def length(self) -> int:
        """The rows of all the shares together."""
        return self.shape[0] if self.by_rows else self.elements

    def own_length(self, rank: int, size: int) -> int:
        first, end = reducescatter.bounds(self.length, rank, size)
        return end - first

    def run_of(self, first: int, end: int, rank: int, size: int) -> tuple[tuple[int, int], slice]:
        """Where a worker has its own among some rows of the variable, and which of them they are.

        The slice counts in rows of a share.
        """
        if self.by_rows:
            own_first, own_end = (max(0, -(-(row - rank) // size)) for row in (first, end))
            return (own_first, own_end), slice(own_first * size + rank - first, None, size)
        first, end = (row * self.elements // self.shape[0] for row in (first, end))
        low, high = reducescatter.bounds(self.length, rank, size)
        begin, stop = (min(high, max(low, place)) for place in (first, end))
        places = slice(begin - first, stop - first) if stop > begin else slice(0, 0)
        return (begin - low, stop - low), places


class Position(NamedTuple):
    """One part of one worker's rows. The parts of all workers are runs of rows, in order."""

    rank: int = 0
    size: int = 1
    part: int = 0
    parts: int = 1

    def bounds(self, rows: int) -> tuple[int, int]:
        """Its first row and the end of its run. The chief has more to do, so gets the least."""
        return even_bounds(rows, self.rank * self.parts + self.part, self.size * self.parts)


Layout = Union[Whole, Split, Partial, Share]
REPLICATED, ON_CHIEF = Whole("replicated"), Whole("on the chief")
SUM = Partial("sum")
JOIN = Partial("join")  # End to end along the first axis, on which they may differ in length.
PRIVATE = Partial("private")  # Nothing can combine them: a kernel keeps them for its gradient.


def split_of(axis: int, outer: Size | None, factor: Size, inner: Size | None) -> Split | None:
    """The layout with those of `outer` and `inner` that are known in time, if either is."""
    if outer is not None and not sizes.is_given(outer):
        outer = None
    if inner is not None and not sizes.is_given(inner):
        inner = None
    return None if outer is None and inner is None else Split(axis, outer, factor, inner)


def sides(layout: Split, length: Size) -> tuple[Size | None, Size | None]:
    """Its outer and inner factors, on an axis of that length. A missing one is worked out."""
    outer, inner = layout.outer, layout.inner
    if outer is None and inner is not None:
        outer = sizes.divide(length, sizes.times(layout.factor, inner))
    elif inner is None and outer is not None:
        inner = sizes.divide(length, sizes.times(layout.factor, outer))
    return outer, inner


def common(a: Split, b: Split) -> Split | None:
    """The layout that describes tensors of both kinds, whatever their lengths, if there is one."""
    if (a.axis, a.factor) != (b.axis, b.factor):
        return None
    outer = a.outer if a.outer == b.outer else None
    inner = a.inner if a.inner == b.inner else None
    return split_of(a.axis, outer, a.factor, inner)


def is_case_of(layout: Layout, general: Layout) -> bool:
    """Whether every tensor in `layout` is also in `general`."""
    if isinstance(layout, Split) and isinstance(general, Split):
        return common(layout, general) == general
    return layout == general


def cut_like(dims: Sequence[Size] | None, like: Split) -> Split | None:
    """A layout for a whole tensor that has something in `common` with `like`, if one is proven."""
    if dims is None or like.axis >= len(dims):
        return None
    for known in (like._replace(inner=None), like._replace(outer=None)):
        outer, inner = sides(known, dims[like.axis])
        if outer is not None and inner is not None:
            return split_of(like.axis, outer, like.factor, inner)
    return None
