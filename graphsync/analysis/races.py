"""Fixes the order in which an update reads a counter, and the same run increments it.

BERT's learning rate has that race, and so has old Keras's Adam. One process sees either value and
is none the worse. Workers that see different ones end the step with different weights.
"""

from __future__ import annotations

from typing import Iterable

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import Operation


class Counters:
    """The counters of one graph, and the ops that read them.

    A Session ignores changes to the ops that it has already been given.
    """

    def __init__(self) -> None:
        self._seen: set[Operation] = set()
        self._readers: dict[Operation, list[Operation]] = {}

    def note_updates(self, updates: Iterable[Operation], reductions: Iterable[Operation]) -> None:
        """Finds the ops behind the updates that read a counter.

        It stops at the reductions: what is read before one may differ, as that evens it out.
        """
        self._seen.update(reductions)
        stack = list(updates)
        self._seen.difference_update(stack)
        while stack:
            op = stack.pop()
            if op not in self._seen:
                self._seen.add(op)
                stack += [tensor.op for tensor in op.inputs]
                if op.type != "Identity":
                    for tensor in op.inputs:
                        variable = ancestry.origin(tensor)
                        if _is_scalar(variable) and _needs_nothing(op):
                            self._readers.setdefault(variable, []).append(op)

    def order(self, writes: Iterable[Operation]) -> None:
        """Makes each write to a counter wait for that counter's readers.

        Those need no feed, so an increment can still be run by itself.
        """
        for write in writes:
            readers = self._readers.get(ancestry.written_by(write))
            if readers and not compat.is_in_control_flow(write) and ancestry.is_relative(write):
                compat.add_control_inputs(write, readers)


def _is_scalar(op: Operation) -> bool:
    if op.type not in ancestry.VARIABLES:
        return False
    return not op.get_attr("shape").dim


def _needs_nothing(reader: Operation) -> bool:
    seen, stack = set(), [reader]
    while stack:
        op = stack.pop()
        if op in seen or op.type in ancestry.VARIABLES:
            continue
        has_state = op.op_def.is_stateful and op.type != "ReadVariableOp"
        is_input = op.type.startswith(("Placeholder", "PyFunc"))
        if has_state or is_input or ancestry.is_write(op) or compat.is_in_control_flow(op):
            return False
        seen.add(op)
        stack += ancestry.sources_of(op)
    return True
