"""Has an op that follows a write to a ref variable on a ps see that write, as in one process.

`v + 0` takes the one read that TensorFlow builds with the variable. In one process that shares the
variable's memory. From a ps it is sent as soon as the run begins.
"""

from __future__ import annotations

from typing import Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import BaseSession, Operation, tf
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.ps.limits import job_of
from graphsync.runtime.group import Group


class FreshReads(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._bits: dict[Operation, int] = {}  # One for each ref variable on a ps.
        self._written: dict[Operation, int] = {}  # The bits of those that are written before an op.

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        marked = provenance.reductions_by_op(self.state.graph)
        for op in ops:
            if op.type in ("Variable", "VariableV2") and job_of(op) == "ps":
                self._bits[op] = 1 << len(self._bits)
            if not self._bits:
                continue
            sources = ancestry.sources_of(op)
            written = self._union(sources)
            if written and not compat.is_in_control_flow(op):
                self._refresh_inputs(op, sources, written)
            if ancestry.is_write(op):
                written |= self._bits.get(ancestry.written_by(op), 0)
            if op in marked:  # Only the chief's train op has the update among its sources.
                written |= self._union([ancestry.op_of(end) for end in marked[op].update])
            if written:
                self._written[op] = written

    def _union(self, ops: Sequence[Operation]) -> int:
        bits = 0
        for op in ops:
            bits |= self._written.get(op, 0)
        return bits

    def _refresh_inputs(self, op: Operation, sources: Sequence[Operation], written: int) -> None:
        for place, tensor in enumerate(list(op.inputs)):
            variable = ancestry.origin(tensor)
            bit = self._bits.get(variable, 0)
            if bit & written and tensor.op.name == f"{variable.name}/read":
                before = [source for source in sources if self._written.get(source, 0) & bit]
                with compat.unfinalized(op.graph), compat.placed_on(variable.device):
                    with tf.control_dependencies(before):
                        fresh = tf.identity(variable.outputs[0], "graphsync_read")
                compat.replace_input(op, fresh, place)
