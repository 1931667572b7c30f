"""Keeps the backward pass from running far ahead of the reductions.

TensorFlow computes whatever is ready, so while one bucket waits it would pile up all the other
gradients. Control dependencies hold back the ops that only later buckets need. They are added
only to ops that an optimizer of ours has just built, which the user's code has never seen:
fetching a held op would start a collective.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

from graphsync import compat
from graphsync.analysis.ancestry import CONTROL_FLOW, ancestors, sources_of
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops import variables
from graphsync.ops.lowering import step
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.py_func import OnBuilt, Stages
from graphsync.runtime.group import Group

# A bucket is computed while the one before it is reduced, unless the two are larger than this.
_OVERLAP_BYTES = 48 << 20


@contextlib.contextmanager
def own_gradients(group: Group, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
    """A context for a `compute_gradients` with these arguments, and for its reduction."""
    # A loss that is a function builds the user's ops in here. A GPU must not wait for the host.
    loss = args[0] if args else kwargs.get("loss")
    if tf.executing_eagerly() or callable(loss) or group.task_server.has_gpus:
        yield
        return
    graph = tf.get_default_graph()
    with holding_back((graph.version, len(graph.get_collection(tf.GraphKeys.SUMMARIES)))):
        yield


class _Scope:
    """The argument of the innermost `holding_back` in a graph."""

    own_ops_after: tuple[int, int] | None = None


@contextlib.contextmanager
def holding_back(own_ops_after: tuple[int, int] | None) -> Iterator[None]:
    """Says which ops a reduction inside may hold back. With None, it may hold back none.

    `own_ops_after` is a version of the graph, and its number of summaries then. The ops after that
    version may be held back, unless the graph has gained summaries.
    """
    scope = state_of().extra(_Scope)
    around, scope.own_ops_after = scope.own_ops_after, own_ops_after
    try:
        yield
    finally:
        scope.own_ops_after = around


class Backpressure:
    """Orders the buckets of one reduction.

    An inter-op thread runs the op that became ready last, and idle threads take the others. So with
    one thread a bucket is reduced and applied while it is in cache, and freed before the next is
    computed. With more, the next may be computed meanwhile. Only speed and memory depend on that.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buckets: list[Sequence[Tensor]] = []
        self._sizes: list[int] = []
        self._stages: list[Stages] = []

    @contextlib.contextmanager
    def next_bucket(self, tensors: Sequence[Tensor]) -> Iterator[OnBuilt]:
        """A context for building a bucket's collective.

        With no `tensors`, it only takes its turn.
        """
        self._buckets.append(tensors)
        self._sizes.append(sum(map(variables.size_of, tensors)))
        with tf.control_dependencies([stages.waited for stages in self._stages[-1:]]):
            yield self._stages.append

    def hold_back(self) -> None:
        """Makes what is computed for a bucket, and for no earlier one, wait for earlier ones."""
        buckets = self._buckets
        own_ops_after = state_of().extra(_Scope).own_ops_after
        if len(self._stages) < 2 or own_ops_after is None:
            return
        if tf.distribute.has_strategy() or not compat.is_at_top_level():
            return
        version, summaries = own_ops_after
        if len(tf.get_collection(tf.GraphKeys.SUMMARIES)) > summaries:
            return  # The wrapped optimizer shows its gradients.
        seen: set[Operation] = set()
        needs = [sorted(ancestors(b, seen), key=compat.serial_number) for b in buckets]
        # The gradient of a loop adds ops to the forward pass, so an old op can need a new one.
        # And a loop stalls until all its inputs have entered, whichever bucket they are for.
        urgent = [
            op for op in seen if compat.serial_number(op) <= version or op.type.endswith("Enter")
        ]
        never_held = ancestors(urgent)
        for number in range(1, len(buckets)):
            gates = self._gates(number)
            held: set[Operation] = set()
            for op in needs[number]:
                if any(source in held for source in sources_of(op)):
                    held.add(op)
                elif op not in never_held and _may_be_large(op):
                    compat.add_control_inputs(op, gates)
                    held.add(op)

    def _gates(self, number: int) -> list[Operation]:
        """The ops that the work for a bucket has to wait for."""
        last = self._stages[number - 1]
        # Within a host a worker does its own summing, so one core has nothing to overlap.
        # Left free, workers would compute two buckets in different orders, and idle in turn.
        group = self._group
        in_step = (
            last.posted is not None
            and group.connection.hosts == 1
            and group.task_server.has_one_core
        )
        if in_step or sum(self._sizes[number - 1 : number + 1]) > _OVERLAP_BYTES:
            gates = [last.ended]
        else:
            gates = [] if last.posted is None else [last.posted]
        if number > 1:
            gates.append(self._stages[number - 2].ended)
        elif sum(self._sizes) > _OVERLAP_BYTES:
            # The ops that give the updates their slots are queued from the start. Left under all
            # later work, they would keep each reduced gradient alive until the end of the step.
            gates.append(step.idle(self._group))
        return gates


def _may_be_large(op: Operation) -> bool:
    if compat.is_in_control_flow(op) or op.type.endswith(CONTROL_FLOW):
        return False
    return op.type != "Const" and any(output.dtype.is_floating for output in op.outputs)
