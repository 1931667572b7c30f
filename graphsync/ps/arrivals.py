"""Gives each value that a synchronous step reads from a ps an Identity on the worker.

A callable can put another tensor in the place of one of the graph's, but TensorFlow then sends it
through the device of the tensor that it replaces.
"""

from __future__ import annotations

from typing import Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import BaseSession, Operation, Tensor, tf
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.ps.limits import job_of
from graphsync.runtime.group import Group

GATHERS = ("GatherV2", "ResourceGather")


class Arrivals(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.sources: dict[Operation, Operation] = {}  # For each Identity, the read or the gather.
        self._identities: dict[str, Tensor] = {}

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        marked = provenance.reductions_by_op(self.state.graph)
        forward = ancestry.ancestors(op for op in ops if op in marked and marked[op].given)
        for op in filter(forward.__contains__, ops):
            for place, tensor in enumerate(list(op.inputs)):
                source = None if op in self.sources else _source_of(tensor)
                if source is not None and job_of(op) != "ps":
                    compat.replace_input(op, self._identity(tensor, source), place)

    def _identity(self, tensor: Tensor, source: Operation) -> Tensor:
        if tensor.name not in self._identities:
            with compat.unfinalized(tensor.graph), compat.placed_on(self.group.device):
                self._identities[tensor.name] = tf.identity(tensor, "graphsync_arrival")
            self.sources[self._identities[tensor.name].op] = source
        return self._identities[tensor.name]


def is_read(op: Operation) -> bool:
    """Whether an op reads a whole variable on a ps."""
    if op.type not in ("Identity", "ReadVariableOp") or op.outputs[0].dtype == tf.resource:
        return False
    return op.inputs[0].op.type in ancestry.VARIABLES and job_of(op.inputs[0].op) == "ps"


def _source_of(tensor: Tensor) -> Operation | None:
    """The op on a ps that reads it from a variable, unless that waits for another."""
    op = tensor.op
    if op.type not in ("Identity", "ReadVariableOp", *GATHERS) or job_of(op) != "ps":
        return None
    if op.control_inputs or compat.is_in_control_flow(op):
        return None
    if op.type in GATHERS or is_read(op):
        return op
    return _source_of(op.inputs[0]) if op.type == "Identity" else None
