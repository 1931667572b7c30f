"""Keeps the variables of different graphs apart. A server knows a variable by its name alone."""

from __future__ import annotations

import collections
from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.compat import Graph, Operation, tf
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.util.errors import MismatchError

_TABLES = ("MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable")
RESOURCES = (*VARIABLES, *_TABLES, *(table + "V2" for table in _TABLES))


class Containers(runs.Observer):
    """The nth graph that has a name keeps it in the nth container, unless the script gives one."""

    uses: collections.Counter[str]  # The job's.

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.on_ps: dict[str, int] = {}
        self.chiefs: dict[str, int] = {}

    def prepare(self, sess: Any, ops: Sequence[Operation]) -> None:
        shared = {variable.op for variable in self.state.shared_variables.values()}
        for op in ops if sess.sess_str else ():
            if op.type in RESOURCES and not op.get_attr("container") and op not in shared:
                is_on_ps = tf.DeviceSpec.from_string(op.device).job == "ps"
                key = op.name + " on a ps" * is_on_ps
                number = self.chiefs.get(key, self.uses[key])
                self.uses[key] = number + 1
                if is_on_ps:
                    self.on_ps[key] = number
                if number:
                    compat.set_container(op, f"graphsync{number}")


def chosen(graph: Graph) -> dict[str, int]:
    containers = state_of(graph).observers.get(Containers)
    return containers.on_ps if containers else {}


def follow_chief(graph: Graph, chiefs: dict[str, int]) -> None:
    """The chief may have run graphs that the other workers have not."""
    for key, number in chosen(graph).items():
        if chiefs.get(key, number) != number:
            raise MismatchError(
                f"the workers have run different numbers of graphs with a variable {key}, and so "
                "mean different ones. Build each graph under a tf.container of its own."
            )
    if chiefs:
        state_of(graph).observers[Containers].chiefs = dict(chiefs)
