"""What graphsync remembers about a graph."""

from __future__ import annotations

import collections
from typing import Any, Callable

from graphsync import compat
from graphsync.compat import Graph, Operation, Tensor, Variable
from graphsync.native.path import GraphRecord
from graphsync.runtime.group import Group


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
    """In eager mode, that of the default graph serves the whole program."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.parts: dict[Group, GroupPart] = {}
        self.ops: list[Any] = []  # The collectives of all groups.

        # Its runs. See runs.py.
        self.group: Group | None = None  # The job's, once they are observed.
        self.observers: dict[type, Any] = {}
        self.version = 0  # Up to which the observers have seen the graph.
        self.shares_variables = False  # Whether the workers are to start from the same values.

        # Its gradients. See gradient.py, and training/.
        self.backward_functions: list[Callable[..., Any]] = []
        self.unweighted: dict[Operation, bool] = {}
        self.unweighable: list[Operation | int] = []
        self.own_ops_after: tuple[int, int] | None = None
        self.reduced_shapes: set[tuple[int | None, ...] | None] = set()
        self.pass_counts: list[Any] = []
        self.first_batches: int | None = None  # A digest. See ps/first_batches.py.
        self.watches: dict[Any, Any] = {}

        # Ops that are built once.
        self.step_id: Tensor | None = None
        self.idle: Operation | None = None
        self.first_by_hand: Any = None
        self.writers: dict[str, tuple[Tensor, list[Operation]]] = {}
        self.readiness: dict[str, list[Tensor]] = {}
        self.saveables: dict[int, tuple[list[Tensor], list[Tensor], Operation]] = {}
        self.savers: dict[int, Any] = {}
        self.shared_variables: dict[Any, Variable] = {}

    def part(self, group: Group) -> GroupPart:
        if group not in self.parts:
            self.parts[group] = GroupPart(self.graph)
            group.graphs.add(self.parts[group])
        return self.parts[group]


def state_of(graph: Graph | None = None) -> GraphState:
    # It lives on the graph itself: it refers to the graph, so a weak table would never let go.
    graph = compat.outermost_graph() if graph is None else graph
    if not hasattr(graph, "_graphsync"):
        graph._graphsync = GraphState(graph)
    return graph._graphsync
