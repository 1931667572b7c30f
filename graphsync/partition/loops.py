"""The layouts and sizes of loop variables, which have to be the same in every turn."""

from __future__ import annotations

from graphsync.partition import inference, sizes
from graphsync.partition.layouts import PARTIAL, REPLICATED, Choice, Layout
from graphsync.partition.nodes import Node, Out
from graphsync.partition.sizes import Size


class LoopVariable:
    """It starts from what enters the loop, and gives way to what comes round."""

    def __init__(self, rows: Size) -> None:
        self._rows = rows
        self._forced: Layout | None = None
        self._varying: set[int] = set()
        self._has_rank = True
        self.changes = 0

    def _force(self, layout: Layout) -> None:
        self._forced, self.changes = layout, self.changes + 1

    def _can_be_split(self, value: Out, layout: Layout) -> bool:
        if value.layout.matches(layout):
            return True
        dims = value.dims or ()
        return layout.axis < len(dims) and sizes.is_multiple(dims[layout.axis], self._rows)

    def enter(self, value: Out) -> Layout:
        forced = self._forced
        if forced is not None and forced.is_split and not self._can_be_split(value, forced):
            self._force(REPLICATED)
        self.layout = self._forced or (value.layout if value.layout.is_split else REPLICATED)
        return self.layout

    def merge(self, node: Node, entered: Out) -> None:
        dims = None
        if self._has_rank and entered.dims is not None:
            dims = [None if a in self._varying else size for a, size in enumerate(entered.dims)]
        node.choice = Choice([self.layout] * len(node.inputs), [self.layout, REPLICATED])
        inference.settle(node, [dims, []])
        self._dims = node.dims[0]

    def come_round(self, value: Out) -> Layout:
        layout, theirs = self.layout, value.layout
        if self._dims is not None and (value.dims is None or len(value.dims) != len(self._dims)):
            self.changes += self._has_rank
            self._has_rank = False
        elif self._dims is not None:
            varying = {
                a for a, pair in enumerate(zip(self._dims, value.dims)) if pair[0] != pair[1]
            }
            self.changes += bool(varying - self._varying)
            self._varying |= varying
        if layout.is_split:
            if self._dims is None or not self._can_be_split(value, layout):
                self._force(REPLICATED)
        elif theirs.is_split and self._forced != REPLICATED:
            self._force(theirs if self._dims is not None else REPLICATED)
        elif theirs == PARTIAL and self._forced is None:
            self._force(PARTIAL)  # An accumulator, which is reduced once, after the loop.
        return layout
