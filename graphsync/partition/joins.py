"""The one layout of tensors that meet: in a cond's Merge, a loop variable, or a container.

They may differ in length, so it keeps only the factors on which all of them agree.
"""

from __future__ import annotations

from typing import Sequence

from graphsync.partition import layouts
from graphsync.partition.layouts import REPLICATED, SUM, Layout, Split
from graphsync.partition.sizes import Size


class Join:
    """Its layout goes from replicated to a sum, to split, to less and less of that, and back."""

    def __init__(self, takes_sums: bool) -> None:
        self.layout: Layout = REPLICATED
        self._takes_sums, self._is_final = takes_sums, False

    @property
    def state(self) -> tuple[Layout, bool]:
        """It never comes back to one that it has left."""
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
