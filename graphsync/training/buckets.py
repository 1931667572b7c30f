"""Reduces dense gradients over the workers, in buckets."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.ops import variables
from graphsync.ops.allreduce import reduce_tensors
from graphsync.ops.lowering import native
from graphsync.ops.lowering.provenance import Reduction
from graphsync.runtime import api
from graphsync.training.backpressure import Backpressure
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Tensor, tf

# A bucket starts as soon as its gradients exist. Small ones save memory, but wait more often.
BUCKET_BYTES = 8 << 20
# In the native path a bucket costs little, and a small one stays in cache until it has been applied.
# Where workers share cores there is less cache for each, and one that waits wastes no core.
_NATIVE_BUCKET_BYTES, _CROWDED_BUCKET_BYTES = 4 << 20, 1 << 20
# NCCL needs larger ones to fill its links.
GPU_BUCKET_BYTES = 16 << 20
# Below this, joining tensors in the graph costs less than handing each one to Python.
FUSE_BYTES = 64 << 10


def reduce_dense(
    tensors: Sequence[Tensor], op: str, name: str | None, reduction: Reduction
) -> list[Tensor]:
    results: list[Tensor] = [None] * len(tensors)
    bucket_bytes, fuse_bytes, native_path = BUCKET_BYTES, FUSE_BYTES, api.current().native_path
    if native_path is not None and native.takes(tensors, op):
        in_cache = _CROWDED_BUCKET_BYTES if native_path.crowded else _NATIVE_BUCKET_BYTES
        bucket_bytes, fuse_bytes = min(bucket_bytes, in_cache), 0
    backpressure, planned = Backpressure(), buckets(tensors, bucket_bytes)
    for bucket in planned:
        groups: dict[Any, list[int]] = {}
        for index in bucket:
            tensor = tensors[index]
            small = tensor.shape.is_fully_defined() and variables.size_of(tensor) < fuse_bytes
            groups.setdefault(tensor.dtype.name if small else index, []).append(index)
        members = [[tensors[index] for index in group] for group in groups.values()]
        with tf_compat.placed_on(api.current().cpu_device):
            sent = [join(like) for like in members]
        with backpressure.next_bucket(sent) as on_built:
            paced = on_built if len(planned) > 1 else None
            reduced = reduce_tensors("gradients", name, sent, op, reduction, paced)
        for group, like, joined in zip(groups.values(), members, reduced):
            for index, result in zip(group, split(joined, like)):
                results[index] = result
    backpressure.hold_back()
    return results


def reduce_on_gpu(
    tensors: Sequence[Tensor], op: str, name: str | None, reduction: Reduction
) -> list[Tensor]:
    """The transport fuses each bucket, and nothing holds the backward pass back."""
    results: dict[int, Tensor] = {}
    for bucket in buckets(tensors, GPU_BUCKET_BYTES):
        given = [tensors[index] for index in bucket]
        results.update(zip(bucket, reduce_tensors("gradients", name, given, op, reduction)))
    return [results[index] for index in range(len(tensors))]


def buckets(tensors: Sequence[Tensor], limit: int) -> list[list[int]]:
    """Positions in `tensors`, last first: the backward pass reaches the last layers first."""
    positions = range(len(tensors))[::-1]
    return variables.batches(positions, lambda index: variables.size_of(tensors[index]), limit)


def join(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return tf.concat([t if t.shape.ndims == 1 else tf.reshape(t, [-1]) for t in tensors], 0)


def split(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [joined]
    pieces = tf.split(joined, [tensor.shape.num_elements() for tensor in like])
    return [p if t.shape.ndims == 1 else tf.reshape(p, t.shape) for p, t in zip(pieces, like)]
