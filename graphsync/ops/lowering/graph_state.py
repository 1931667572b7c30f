"""What graphsync remembers about a graph."""

from __future__ import annotations

import collections
import ctypes
import itertools
from typing import Any, NamedTuple

from graphsync.engine.request import digest
from graphsync.runtime import api
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Graph, Tensor


class Identity(NamedTuple):
    """What a collective pairs by."""

    graph: ctypes.c_int64  # Its number, which may yet change, or -1 if the collective has a name.
    place: bytes

    def key(self) -> tuple[int, bytes]:
        return self.graph.value, self.place


class GraphState:
    def __init__(self) -> None:
        self.step_id: Tensor | None = None
        self.has_collectives = False
        self.allreduce_ops = 0
        self.own_ops_after: Any = None  # See backpressure.py.
        self.origins: dict[tuple[Any, int], Any] = {}  # Collectives' outputs in this very graph.
        self.reduced_variables: set[str | None] = set()
        self.ps_bytes: collections.Counter[int] = collections.Counter()
        self.ps_variables = 0
        self.built: dict[Any, Any] = {}  # Ops that are built once, and found again by a key.
        self._number = ctypes.c_int64(-1)
        self._uses: collections.Counter[str | None] = collections.Counter()

    def new_identity(self, name: str | None) -> Identity:
        """A collective's name, or else its graph; and how many came before it there."""
        self.has_collectives = True
        self._uses[name] += 1
        place = digest((name, self._uses[name]))
        if name is None and self._number.value < 0:
            self._number.value = next(api.current().graph_numbers)
        return Identity(self._number if name is None else ctypes.c_int64(-1), place)

    def renumber(self, number: int) -> None:
        """For workers that know they hold the same graph, whatever others each has built."""
        self._number.value = number
        api.current().graph_numbers = itertools.count(number + 1)


def state_of(graph: Graph | None = None) -> GraphState:
    # It lives on the graph itself: it refers to the graph, so a weak table would never let go.
    graph = tf_compat.outermost_graph() if graph is None else graph
    if not hasattr(graph, "_graphsync"):
        graph._graphsync = GraphState()
    return graph._graphsync
