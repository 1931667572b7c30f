"""Reduces dense gradients over the workers, in buckets."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.native import network
from graphsync.ops import variables
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import gpu, lower, native
from graphsync.runtime.group import Group
from graphsync.training.backpressure import Backpressure
from graphsync.util import fusion

# A bucket starts as soon as its gradients exist. Small ones save memory, but wait more often.
BUCKET_BYTES = 8 << 20
# NCCL needs larger ones to fill its links.
GPU_BUCKET_BYTES = 16 << 20
# Below this, joining tensors in the graph costs less than handing each to Python or to a ps.
_FUSE_BYTES = 64 << 10


def reduce_dense(
    group: Group, tensors: Sequence[Tensor], new_allreduce: Callable[[], Allreduce]
) -> list[Tensor]:
    on_gpu = {index: tensor for index, tensor in enumerate(tensors) if gpu.takes(group, tensor)}
    on_host = {index: tensor for index, tensor in enumerate(tensors) if index not in on_gpu}
    results: dict[int, Tensor] = {}
    # NCCL's transport does its own fusing, and nothing holds a GPU's backward pass back.
    for bucket in plan(group, _sizes(on_gpu), GPU_BUCKET_BYTES):
        results.update(zip(bucket, lower.lower(new_allreduce(), [tensors[i] for i in bucket])))

    bucket_bytes, fuse_bytes = BUCKET_BYTES, _FUSE_BYTES
    if native.takes(new_allreduce(), list(on_host.values())):
        bucket_bytes, fuse_bytes = _native_bytes(group), 0
    backpressure, planned = Backpressure(group), plan(group, _sizes(on_host), bucket_bytes)
    has_several = len(planned) > 1
    for bucket in planned:
        with compat.placed_on(group.cpu_device):
            fused = Fused([tensors[index] for index in bucket], below_bytes=fuse_bytes)
        with backpressure.next_bucket(fused.tensors) as on_built:
            reduced = lower.lower(new_allreduce(), fused.tensors, on_built if has_several else None)
        results.update(zip(bucket, fused.split(reduced)))
    backpressure.hold_back()
    return [results[index] for index in range(len(tensors))]


def usual_bytes(group: Group) -> int:
    return GPU_BUCKET_BYTES if group.connection.gpu_router is not None else _native_bytes(group)


def _native_bytes(group: Group) -> int:
    path = group.native_path
    return BUCKET_BYTES if path is None else min(BUCKET_BYTES, path.bucket_bytes)


def plan(group: Group, sizes: dict[int, int], usual_bytes: int) -> list[list[int]]:
    """The keys in each bucket, last first: the backward pass reaches the last layers first."""
    limit = max(usual_bytes, network.least_bucket_bytes(group.connection.hosts))
    return variables.batches(list(sizes)[::-1], sizes.__getitem__, limit)


def _sizes(tensors: dict[int, Tensor]) -> dict[int, int]:
    return {index: variables.size_of(tensor) for index, tensor in tensors.items()}


class Fused:
    """Tensors, with the small ones of each dtype and destination joined in the graph."""

    def __init__(
        self, given: Sequence[Any], devices: Sequence[str] = (), below_bytes: int = _FUSE_BYTES
    ) -> None:
        self._given, self._devices = given, devices
        sizes = [
            ((tensor.dtype.name, devices and devices[index]), variables.size_of(tensor))
            if isinstance(tensor, tf.Tensor) and tensor.shape.is_fully_defined()
            else (None, float("inf"))
            for index, tensor in enumerate(given)
        ]
        self._groups = fusion.groups(sizes, below_bytes)
        self.tensors = [join([given[index] for index in group]) for group in self._groups]

    def split(self, joined: Sequence[Tensor]) -> list[Any]:
        results = list(self._given)
        for group, tensor in zip(self._groups, joined):
            with compat.placed_on(self._devices[group[0]] if self._devices else None):
                for index, piece in zip(group, split(tensor, [self._given[i] for i in group])):
                    results[index] = piece
        return results


def join(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return tf.concat([t if t.shape.ndims == 1 else tf.reshape(t, [-1]) for t in tensors], 0)


def split(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [joined]
    pieces = tf.split(joined, [tensor.shape.num_elements() for tensor in like])
    return [p if t.shape.ndims == 1 else tf.reshape(p, t.shape) for p, t in zip(pieces, like)]
