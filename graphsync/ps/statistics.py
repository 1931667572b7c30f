"""Has the moving statistics of batch norm on a ps cover the rows of all workers.

In a synchronous step each worker moves a copy of its own. The chief then writes their mean.
"""

from __future__ import annotations

import contextlib
from typing import Any, Collection, Iterator, Sequence

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import BaseSession, Graph, Operation, tf
from graphsync.ops.allgather import gather_from_active
from graphsync.ops.averaging import Average
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.identity import Op

_KIND = "reading the moving statistics"


def move_to_worker(
    nodes: Extension, copied: Collection[Operation], variables: Sequence[Operation], device: str
) -> None:
    """Among the `nodes`, moves the copies of the ops that lie with the `variables` off the ps."""
    groups = {group for variable in variables for group in variable.colocation_groups()}
    moved, callers = set(variables), {}
    for op in sorted(copied, key=compat.serial_number):
        links = [tensor.op for tensor in op.inputs if ancestry.is_link(tensor.dtype)]
        takes_one = not moved.isdisjoint(links)
        if takes_one and ancestry.calls_functions(op.type):
            callers[nodes.prefix + op.name] = op
        elif takes_one:
            moved.add(op)
        if not groups.isdisjoint(op.colocation_groups()):
            moved.add(op)
    names = {nodes.prefix + op.name for op in moved}
    for node in nodes.graph_def.node:
        if node.name in names:
            extension.place(node, device)
        if node.name in callers:
            _drop_colocations(nodes, node, callers[node.name].graph, device)


def _drop_colocations(nodes: Extension, caller: tf.NodeDef, graph: Graph, device: str) -> bool:
    """Moves the colocated nodes of a caller's functions, and returns whether there are any.

    Their groups have the same names as the original's, which lies on the ps. A node that takes a
    variable still follows that.
    """

    def edit(function: Any) -> bool:
        has_changed = False
        for node in function.node_def:
            if compat.COLOCATION in node.attr:
                extension.place(node, device)
                has_changed = True
            if ancestry.calls_functions(node.op):
                has_changed |= _drop_colocations(nodes, node, graph, device)
        return has_changed

    return nodes.edit_functions(caller, graph, edit)


class OwnStatistics:
    """One worker's copies of batch norm's moving statistics, in one Session."""

    def __init__(
        self,
        sess: BaseSession,
        collective: Op,
        on_ps: Sequence[tf.NodeDef],
        own: Sequence[tf.NodeDef],
        ahead: set[str],
    ) -> None:
        """All kinds of step share `ahead`: the variables whose copies are newer than the ps's."""
        self._collective, self._ahead = collective, ahead
        self._names = {variable.name for variable in on_ps}
        nodes = Extension()
        loads = [nodes.assign(copy, nodes.read(variable)) for copy, variable in zip(own, on_ps)]
        stores = [nodes.assign(variable, nodes.read(copy)) for copy, variable in zip(own, on_ps)]
        compat.extend_session(sess, nodes.graph_def)
        self._load = extension.make_callable(sess, targets=loads)
        self._store = extension.make_callable(sess, targets=stores)
        self._average = Average(sess, collective, own, on_ps if collective.group.is_chief else ())

    def before_pass(self) -> None:
        if not self._names <= self._ahead:
            self._load()
            self._ahead.update(self._names)
            # The chief may be about to use `moved_on_the_ps`.
            key = _KIND, self._collective.record.place
            gather_from_active(self._collective.group, None, _KIND, key)

    @contextlib.contextmanager
    def moved_on_the_ps(self) -> Iterator[None]:
        """Lets the script's own ops move them on the ps: a server traces no other run."""
        self._store()
        yield
        self._load()

    def after_step(self) -> None:
        self._ahead.difference_update(self._names)
        self._average.run()
