"""Refuses to send a variable whole that is too large for one of TensorFlow's messages.

The ps would abort. Such a variable works as long as only its rows leave the ps.
"""

from __future__ import annotations

from typing import Iterable, Sequence

from graphsync.analysis import ancestry
from graphsync.compat import BaseSession, Operation, RunCall, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.runtime.group import Group
from graphsync.util.base_errors import SetupError

MESSAGE_BYTES = (2 << 30) - 1024  # Less some room for the message's header.


class SizeChecks(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._too_large: list[Variable] = []
        self._passed: set[tuple[str, ...]] = set()

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        found = self.state.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        self._too_large = [
            v for v in found if variables.size_of(v) > MESSAGE_BYTES and variables.is_on_ps(v)
        ]
        if self._too_large:  # A Saver's ops may never run, and are checked when they do.
            self._check(op for op in ops if not op.name.startswith("save"))

    def before(self, call: RunCall) -> None:
        if not self._too_large:
            return
        ends = call.ends
        names = tuple(end.name for end in ends)
        if names not in self._passed:
            self._check(ancestry.ancestors(ends))
            for end in ends:
                if isinstance(end, tf.Tensor) and job_of(end.op) == "ps":
                    self._refuse_if_too_large(end, "the script")
            self._passed.add(names)

    def _check(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            for tensor in op.inputs:
                if op.device and (job_of(op) == "ps") != (job_of(tensor.op) == "ps"):
                    self._refuse_if_too_large(tensor, op.name)

    def _refuse_if_too_large(self, tensor: Tensor, reader: str) -> None:
        if tensor.dtype != tf.resource and variables.size_of(tensor) > MESSAGE_BYTES:
            like = [v for v in self._too_large if v.shape == tensor.shape] or self._too_large
            raise SetupError(
                f"{variables.name_of(like[0])} has {variables.size_of(like[0]) / 2**30:.2f} GiB "
                f"and is on a ps, but TensorFlow cannot send 2 GiB at once ({tensor.name}, to "
                f"{reader}). "
                "Split it: tf.get_variable(..., partitioner=tf.variable_axis_size_partitioner(1 << "
                "30)). Or use it only through tf.nn.embedding_lookup and Saver(sharded=True)."
            )


def job_of(op: Operation) -> str | None:
    """The job on which an op runs. It may name the worker, and yet be placed with its variable."""
    partners = [
        op.graph.get_operation_by_name(name[5:].decode()) for name in op.colocation_groups()
    ]
    if ancestry.is_write(op):
        partners.append(ancestry.written_by(op))
    elif not ancestry.calls_functions(op.type):
        partners += [ancestry.origin(tensor) for tensor in op.inputs if tensor.dtype == tf.resource]
    jobs = [tf.DeviceSpec.from_string(each.device).job for each in [op, *partners]]
    return "ps" if "ps" in jobs else jobs[0]
