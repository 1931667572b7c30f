"""What graphsync remembers about a graph."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, TypeVar

from graphsync import compat
from graphsync.compat import Graph, Tensor, Variable
from graphsync.native.path import GraphRecord
from graphsync.runtime.group import Group

if TYPE_CHECKING:
    from graphsync.ops.lowering.identity import Op

Extra = TypeVar("Extra")


class GroupPart:
    """The collectives that one group has in one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.record = GraphRecord(number=-1)
        self.step_id = 0.0  # Of the latest run that has posted through Python.
        self.serial: int | None = None  # Among the graphs that have collectives, named or not.
        self.ops: list[Op] = []
        self.names: collections.Counter[str | None] = collections.Counter()


class GraphState:
    """What several modules have to know about one graph.

    In eager mode, the state of the default graph serves the whole program.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._extras: dict[type, Any] = {}

        # Its collectives.
        self.parts: dict[Group, GroupPart] = {}
        self.ops: list[Op] = []  # Those of all groups.
        self.step_id: Tensor | None = None

        # Its runs. See runs.py.
        self.group: Group | None = None  # The job's, once they are observed.
        self.observers: dict[type, Any] = {}
        self.version = 0  # Up to which the observers have seen the graph.

        # Its training. See training/ and ps/.
        self.shares_variables = False  # Whether the workers are to start from the same values.
        self.shared_variables: dict[Any, Variable] = {}
        self.reduced_shapes: set[tuple[int | None, ...] | None] = set()
        self.pass_counts: list[Any] = []
        self.first_batches: int | None = None  # A digest of them.
        self.watches: dict[Any, Any] = {}

    def extra(self, cls: type[Extra]) -> Extra:
        """This graph's one instance of a class, in which a module keeps state of its own."""
        if cls not in self._extras:
            self._extras.setdefault(cls, cls())
        return self._extras[cls]

    def part(self, group: Group) -> GroupPart:
        if group not in self.parts:
            self.parts[group] = GroupPart(self.graph)
            group.pairing.graphs.add(self.parts[group])
        return self.parts[group]


def state_of(graph: Graph | None = None) -> GraphState:
    # It lives on the graph itself: it refers to the graph, so a weak table would never let go.
    graph = compat.outermost_graph() if graph is None else graph
    if not hasattr(graph, "_graphsync"):
        graph._graphsync = GraphState(graph)
    return graph._graphsync
