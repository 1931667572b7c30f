"""The one layout of tensors that meet: in a cond's Merge, a loop variable, or a container.

They may differ in length, so it keeps only the factors on which all of them agree.
"""

from __future__ import annotations

from typing import Sequence

from graphsync.partition import layouts
from graphsync.partition.layouts import REPLICATED, SUM, Layout, Split
from graphsync.partition.sizes import Size


class Join:
    """The layout of the tensors that meet in one place.

    As more are offered, it may go from replicated to a sum, to split, to split with fewer known
    factors, and at last to replicated for good.
    """

    def __init__(self, takes_sums: bool) -> None:
        self.layout: Layout = REPLICATED
        self._takes_sums, self._is_final = takes_sums, False

    @property
    def state(self) -> tuple[Layout, bool]:
        """What tells whether it has changed. It never returns to an earlier state."""
        return self.layout, self._is_final

    def replicate(self) -> None:
        self.layout, self._is_final = REPLICATED, True

    def offer(self, layout: Layout, dims: Sequence[Size] | None) -> Layout:
        """Makes room for a tensor. Returns the layout into which that has to be brought."""
        if self._is_final:
            return REPLICATED
        if not isinstance(self.layout, Split):
            if isinstance(layout, Split) or (layout == SUM and self._takes_sums):
                self.layout = layout
            return self.layout
        for own in (layout, layouts.cut_like(dims, self.layout)):
            shared = layouts.common(own, self.layout) if isinstance(own, Split) else None
            if own is not None and shared is not None:
                self.layout = shared
                return own
        self.replicate()
        return REPLICATED


def shifted(layout: Layout, by: int) -> Layout:
    """The layout of the same tensor with so many more axes in front, or fewer."""
    if not isinstance(layout, Split):
        return layout
    return layout._replace(axis=layout.axis + by) if layout.axis + by >= 0 else REPLICATED
