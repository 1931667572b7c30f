"""Reduces dense gradients on the GPUs, through TensorFlow's collective op with the NCCL hint.

NCCL pairs operations by launch order alone, and checks no sizes. So each bucket launches only
inside a turn, which all workers take in the same order. That holds for any mix of optimizers and
conds in one run, which a chain of control dependencies cannot do without running them all.
"""

from __future__ import annotations

from typing import Callable, Sequence

from graphsync import job, tf_compat
from graphsync.cluster.server import marker_is_set
from graphsync.graph import bridge, dense, variables
from graphsync.graph.state import state_of
from graphsync.tf_compat import Operation, Tensor, tf
from graphsync.transport.request import Request, digest
from graphsync.transport.turns import Turn

DEVICE_TYPE = "GPU"  # On "CPU" the same graph runs through TensorFlow's ring.
BUCKET_BYTES = 16 << 20
_GROUP_KEY = 0x6773796E  # MirroredStrategy counts its groups from 1.
_FIRST_INSTANCE_KEY = 1 << 30
_DTYPES = tf_compat.COLLECTIVE_DTYPES


def takes(tensor: Tensor) -> bool:
    """What it does not take goes through the host. An instance's shape is fixed for good."""
    if job.current().turnstile is None or tf_compat.is_eager_outside():
        return False
    return tensor.dtype.base_dtype in _DTYPES and bool(tensor.shape.num_elements())


def reduce_on_devices(
    tensors: Sequence[Tensor], op: str, name: str | None, annotate: Callable[[Request], Request]
) -> list[Tensor]:
    results: list[Tensor] = [None] * len(tensors)
    before: list[Operation] = []
    with tf_compat.placed_on(f"{job.current().device}/device:{DEVICE_TYPE}:0"):
        for bucket in dense.buckets(tensors, BUCKET_BYTES):
            for dtype in _DTYPES:
                group = [index for index in bucket if tensors[index].dtype.base_dtype == dtype]
                if group:
                    members = [tensors[index] for index in group]
                    reduced, *before = _reduce(dense.join(members), op, name, annotate, before)
                    for index, result in zip(group, dense.split(reduced, members)):
                        results[index] = result
    return results


def _reduce(
    joined: Tensor,
    op: str,
    name: str | None,
    annotate: Callable[[Request], Request],
    before: Sequence[Operation],
) -> tuple[Tensor, Operation]:
    """The reduced tensor, and the op that ends its turn."""
    member = job.current()
    turnstile = member.turnstile
    assert turnstile is not None
    # Instance keys belong to the Server, and so must never repeat, even in another graph.
    key = int.from_bytes(digest(state_of().new_identity(name).key()), "little") % (1 << 29)
    while key in member.instance_keys:
        key += 1
    member.instance_keys.add(key)
    terms = [("operation", f"NCCL {op}"), ("value", variables.describe(joined)), ("key", str(key))]

    divide_first = op == "mean" and joined.dtype == tf.float16  # Its sum could overflow.
    given = joined / member.size if divide_first else tf.identity(joined)
    with tf_compat.placed_on(member.cpu_device):
        on_server = marker_is_set()
    with tf.control_dependencies([given, *before]):
        turn = bridge.collective_op(
            "gradients",
            name,
            [on_server],
            lambda v: annotate(Turn(turnstile, terms, bool(v[0]))),
        )
    hint = {"communication_hint": "nccl" if DEVICE_TYPE == "GPU" else "ring"}
    with tf.control_dependencies([turn]):
        total = tf.raw_ops.CollectiveReduce(
            input=given,
            group_size=member.size,
            group_key=_GROUP_KEY,
            instance_key=_FIRST_INSTANCE_KEY + key,
            merge_op="Add",
            final_op="Id",
            subdiv_offsets=[0],
            **(hint if tf_compat.COLLECTIVES_TAKE_A_HINT else {}),
        )
    with tf_compat.placed_on(member.cpu_device), tf.control_dependencies([total]):
        release = bridge.python_op(turnstile.release, [], [])
    with tf.control_dependencies([release]):
        return total / member.size if op == "mean" and not divide_first else tf.identity(
            total
        ), release
