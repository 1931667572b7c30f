"""What graphsync remembers about a graph."""

from __future__ import annotations

import collections
from typing import Any

from graphsync import job, tf_compat
from graphsync.tf_compat import Graph, Tensor
from graphsync.transport.request import digest


class GraphState:
    def __init__(self) -> None:
        self.run_marker: Tensor | None = None
        self.has_collectives = False
        self.origins: dict[tuple[Any, int], Any] = {}  # Collectives' outputs, by op and index.
        self.reduced_variables: set[str | None] = set()
        self.ps_bytes: collections.Counter[int] = collections.Counter()
        self.ps_variables = 0
        self.built: dict[Any, Any] = {}  # Ops that are built once, and found again by a key.
        self._number: int | None = None
        self._uses: collections.Counter[str | None] = collections.Counter()

    def new_identity(self, name: str | None) -> bytes:
        """A collective's key: its name, or else its graph; and how many came before it there."""
        self.has_collectives = True
        self._uses[name] += 1
        if name is None and self._number is None:
            self._number = next(job.current().graph_numbers)
        return digest((self._number if name is None else name, self._uses[name]))


def state_of(graph: Graph | None = None) -> GraphState:
    # It lives on the graph itself: it refers to the graph, so a weak table would never let go.
    graph = tf_compat.outermost_graph() if graph is None else graph
    if not hasattr(graph, "_graphsync"):
        graph._graphsync = GraphState()
    return graph._graphsync
