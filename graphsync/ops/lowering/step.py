"""Two nodes that all collectives of a graph share."""

from __future__ import annotations

import time

from graphsync import compat
from graphsync.compat import Graph, Operation, Tensor, tf
from graphsync.native import kernels, loader
from graphsync.ops.lowering import waiting
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.identity import Op
from graphsync.runtime.group import Group

_CALLED_BY_HAND = ("allreduce", "allgather", "reducescatter", "alltoall")
_IMPORTED = (
    "graphsync op (it runs only in the process that built it, and not in an imported graph: "
    "build the train op anew, and restore the variables)"
)


def step_id(group: Group) -> Tensor:
    """The time at which this run first asked for it.

    No stock op gives the step's own id, and `tf.timestamp` refuses to run under op determinism.
    """
    if not compat.can_capture_outer_tensors():
        return _now_in_python()
    graph = compat.outermost_graph()
    state = state_of(graph)
    if state.step_id is None:
        with graph.as_default(), graph.control_dependencies(None), graph.name_scope(None):
            with compat.placed_on(group.cpu_device), graph.name_scope("graphsync_step"):
                state.step_id = _build_step_id(graph)
    return state.step_id


def _now_in_python() -> Tensor:
    (now,) = compat.python_op(time.time, [], [tf.float64]).outputs
    now.set_shape([])
    return now


def _build_step_id(graph: Graph) -> Tensor:
    library = loader.find()[0]
    if library is None or kernels.obstacle(library):
        now = _now_in_python()
    else:
        (now,) = kernels.call("step_id", [tf.constant(0.0)], [tf.float64])
        now.set_shape([])

    def disable(node: tf.NodeDef) -> None:
        """Keeps a copy of the graph from using the original's collectives, on one worker alone."""
        if node.name == now.op.name:
            node.attr["token"].s = _IMPORTED.encode()

    if not graph.building_function:
        compat.edit_on_export(graph, disable)
    return now


class _Idling:
    """What a graph has for the collectives that wait until its run is idle."""

    first_by_hand: Op | None = None
    idle: Operation | None = None


def is_one_of_many(op: Op) -> bool:
    """Whether a new collective should be posted at once, and waited for only after `idle`."""
    if op.collective.kind not in _CALLED_BY_HAND or not compat.is_at_top_level():
        return False
    idling = state_of().extra(_Idling)
    idling.first_by_hand = idling.first_by_hand or op
    return idling.first_by_hand is not op


def idle(group: Group) -> Operation:
    """An op that tends to run once everything else that is ready has.

    TensorFlow starts independent ops in an order that differs from process to process, so among
    hundreds of allreduces half would take the slow way of waiting. Posted first and waited for
    afterwards, they find their partners at once. What follows an op that ran on a thread of its
    own goes to the back of the inter-op queue. Only speed depends on that.
    """
    state = state_of()
    idling = state.extra(_Idling)
    if idling.idle is None:
        record = next((op.record.handle for op in state.ops if op.record.handle), 0)

        def graphsync_settle(record_handle: Tensor, step: Tensor) -> Tensor:
            if record:
                return kernels.call("settle", [record_handle, step], [tf.int64])[0]
            return tf.raw_ops.PyFunc(input=[record_handle], token=token, Tout=[tf.int64])[0]

        token = compat.register_callback(state.graph, lambda given: given)
        function = compat.define(graphsync_settle, tf.int64, tf.float64)
        first, graph = step_id(group), tf.get_default_graph()
        with graph.control_dependencies(None), graph.name_scope(None):
            with compat.placed_on(group.cpu_device), graph.name_scope("graphsync_idle"):
                given = [tf.constant(record, tf.int64), first]
                with waiting.in_process_of(first):
                    done = waiting.on_another_thread(function)(given)
                # Grappler would remove any op without state, and then nothing would be queued.
                idling.idle = tf.raw_ops.Assert(condition=done >= 0, data=[done])
    return idling.idle
