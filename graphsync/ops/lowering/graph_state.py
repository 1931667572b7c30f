"""What graphsync remembers about a graph."""

from __future__ import annotations

import collections
from typing import Any, Callable

from graphsync.native.path import GraphRecord
from graphsync.runtime.group import Group
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Graph, Tensor


class GroupPart:
    """The collectives that one group has in one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.record = GraphRecord(number=-1)
        self.step_id = 0.0  # Of the latest run that has posted through Python.
        self.serial: int | None = None  # Among the graphs that have collectives, named or not.
        self.ops: list[Any] = []
        self.names: collections.Counter[str | None] = collections.Counter()


class GraphState:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.group: Group | None = None  # The job's, once its runs are watched.
        self.parts: dict[Group, GroupPart] = {}
        self.ops: list[Any] = []  # The collectives of all groups.
        self.has_unweighable = False
        self.unweighted: dict[Any, bool] = {}  # See gradient.py.
        self.step_id: Tensor | None = None
        self.own_ops_after: Any = None  # See backpressure.py.
        self.origins: dict[tuple[Any, int], Any] = {}  # Collectives' outputs in this very graph.
        self.reduced_variables: set[str | None] = set()
        self.ps_bytes: collections.Counter[int] = collections.Counter()
        self.ps_variables = 0
        self.built: dict[Any, Any] = {}  # Ops that are built once, and found again by a key.
        # What is to happen round a Session's run. Each returns whether it is wanted again.
        self.before_run: list[Callable[[Any, Any], bool]] = []
        self.after_run: list[Callable[[Any, Any], bool]] = []

    def part(self, group: Group) -> GroupPart:
        if group not in self.parts:
            self.parts[group] = GroupPart(self.graph)
            group.graphs.add(self.parts[group])
        return self.parts[group]


def state_of(graph: Graph | None = None) -> GraphState:
    # It lives on the graph itself: it refers to the graph, so a weak table would never let go.
    graph = tf_compat.outermost_graph() if graph is None else graph
    if not hasattr(graph, "_graphsync"):
        graph._graphsync = GraphState(graph)
    return graph._graphsync
