"""Which task each op runs on."""

from __future__ import annotations

import collections
from typing import Any, Callable

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.cluster.layout import Task
from graphsync.compat import Graph, Operation, tf
from graphsync.ops import variables
from graphsync.ps import graphs
from graphsync.ps.containers import RESOURCES
from graphsync.runtime import api
from graphsync.util.checks import check_choice, check_whole


def worker_device() -> str:
    """This task's device, for what must not go to a ps. Empty if Sessions use no server.

    Example:
        gs.init(num_ps=1)
        with tf.device(gs.replica_device_setter()), tf.device(gs.worker_device()):
            assert "/job:worker" in tf.Variable(0.0).device
    """
    return api.current().group.device


def replica_device_setter(
    *, strategy: str | Callable[[Operation], int] = "balanced"
) -> Callable[[Operation], str]:
    """A device function that puts variables on the ps tasks, and other ops on this worker.

    An inner device scope wins. With no ps, everything stays on this worker.

    Args:
        strategy: "balanced" picks the ps that holds the fewest bytes so far, and "round_robin"
            the next one. A callable gets a variable's op and returns a ps's index.

    Example:
        gs.init(num_ps=1)
        with tf.device(gs.replica_device_setter()):
            assert "/job:ps" in tf.Variable(0.0).device
    """
    if not callable(strategy):
        check_choice("strategy", strategy, ("balanced", "round_robin"))
    job = api.current()

    def choose_ps(op: Operation, fixed: int | None) -> int:
        # The counts are the graph's, so that several setters balance together.
        placed, count = graphs.watch(job, op.graph), len(job.layout.ps)
        if fixed is not None:
            task = fixed
        elif callable(strategy):
            task = check_whole(
                f"the ps that strategy picks for {op.name}", strategy(op), 0, count - 1
            )
        elif strategy == "round_robin":
            task = len(placed.ops) % count
        else:
            task = min(range(count), key=placed.ps_bytes.__getitem__)
        placed.ops.append(op)
        placed.ps_bytes[task] += max(1, variables.bytes_held_by(op))
        return task

    def place(op: Operation) -> str:
        if not job.group.device:
            return op.device
        inner = tf.DeviceSpec.from_string(op.device or "")
        if job.layout.ps and op.type in RESOURCES and inner.job in (None, "ps"):
            outer = f"/job:ps/replica:0/task:{choose_ps(op, inner.task)}"
            if inner.job is None:
                graphs.watch(job, op.graph).by_default.add(op)
        elif inner.job in (None, job.layout.me.job):
            outer = job.group.device
        else:
            return op.device
        return tf.DeviceSpec.from_string(outer).make_merged_spec(inner).to_string()

    return place


def keep_local_ops_here(me: Task, graph: Graph) -> None:
    """Makes ops that name no job mean this task, as they do in a Session without a server.

    TensorFlow 1.15 would give them to the first task, and MirroredStrategy calls its own "task:0".
    """
    here = tf.DeviceSpec.from_string(me.device)
    for op in graph.get_operations():
        spec = tf.DeviceSpec.from_string(op.device)
        holds_state = op.type in VARIABLES or op.type in ("PyFunc", "If")
        is_free = op.colocation_groups() == [b"loc:@" + op.name.encode()]
        if spec.job is None and (spec.task == 0 or (holds_state and is_free)):
            compat.set_device(op, spec.make_merged_spec(here).to_string())


def describe_placement(graph: Graph | None = None) -> str:
    """A table of the variables, bytes and share of bytes on each device.

    Example:
        with tf.device(gs.replica_device_setter()):
            tf.Variable(tf.zeros([250]))
        assert "1,000" in gs.describe_placement()
    """
    sizes: dict[str, list[int]] = collections.defaultdict(list)
    for task in api.current().layout.ps:
        sizes[task.device] = []
    for op in (graph or tf.get_default_graph()).get_operations():
        if op.type in VARIABLES:
            sizes[op.device or "this worker"].append(variables.bytes_held_by(op))
    total = sum(map(sum, sizes.values())) or 1
    rows: list[Any] = [("device", "variables", "bytes", "share")]
    rows += [(d, len(s), f"{sum(s):,}", f"{sum(s) / total:.1%}") for d, s in sorted(sizes.items())]
    width = max(len(row[0]) for row in rows)
    return "\n".join("{:<{}}  {:>9}  {:>15}  {:>6}".format(row[0], width, *row[1:]) for row in rows)
