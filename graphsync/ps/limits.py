"""Refuses to send a variable whole that is too large for one of TensorFlow's messages.

The ps would abort. Such a variable works as long as only its rows leave the ps.
"""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from graphsync.ops import variables
from graphsync.ops.lowering import provenance, runs
from graphsync.runtime.group import Group
from graphsync.util.errors import SetupError
from graphsync.util.tf_compat import Graph, Operation, Tensor, tf

MESSAGE_BYTES = (2 << 30) - 1024  # Less some room for the message's header.


def watch(group: Group, graph: Graph) -> None:
    state = runs.watch(group, graph)
    if "limits" not in state.built:
        state.built["limits"] = _Check(graph)
        state.before_run.append(state.built["limits"])


class _Check:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._version = graph, -1
        self._too_large: list[Any] = []
        self._passed: set[tuple[str, ...]] = set()

    def __call__(self, sess: Any, fetches: Sequence[Any]) -> bool:
        if self._version != self._graph.version:
            found = self._graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            self._too_large = [
                v for v in found if variables.size_of(v) > MESSAGE_BYTES and variables.is_on_ps(v)
            ]
            if self._too_large:
                # A Saver's ops may never run, and are checked when they do.
                ops = self._graph.get_operations()
                self._check(op for op in ops if not op.name.startswith("save"))
            self._version = self._graph.version
        names = tuple(fetch.name for fetch in fetches) if self._too_large else ()
        if names and names not in self._passed:
            self._check(provenance.ancestors(fetches))
            for fetch in fetches:
                if isinstance(fetch, tf.Tensor) and _job_of(fetch.op) == "ps":
                    self._refuse_if_too_large(fetch, "the script")
            self._passed.add(names)
        return True

    def _check(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            for tensor in op.inputs:
                if op.device and (_job_of(op) == "ps") != (_job_of(tensor.op) == "ps"):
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


def _job_of(op: Operation) -> str | None:
    """An initializer has the worker's device, but is colocated with its variable."""
    partners = [
        op.graph.get_operation_by_name(name[5:].decode()) for name in op.colocation_groups()
    ]
    jobs = [tf.DeviceSpec.from_string(each.device).job for each in [op, *partners]]
    return "ps" if "ps" in jobs else jobs[0]
