"""Reduces dense gradients over the workers, in buckets."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from graphsync.graph import variables
from graphsync.graph.allreduce import reduce_tensors
from graphsync.tf_compat import Tensor, tf
from graphsync.transport.request import Request

# A bucket starts as soon as its gradients exist. Smaller ones overlap more, and wait more often.
BUCKET_BYTES = 32 << 20
# Below this, joining tensors in the graph costs less than handing each one to Python.
FUSE_BYTES = 64 << 10


def reduce_dense(
    tensors: Sequence[Tensor], op: str, name: str | None, annotate: Callable[[Request], Request]
) -> list[Tensor]:
    results: list[Tensor] = [None] * len(tensors)
    for bucket in buckets(tensors, BUCKET_BYTES):
        groups: dict[Any, list[int]] = {}
        for index in bucket:
            tensor = tensors[index]
            small = tensor.shape.is_fully_defined() and variables.size_of(tensor) < FUSE_BYTES
            groups.setdefault(tensor.dtype.name if small else index, []).append(index)
        members = [[tensors[index] for index in group] for group in groups.values()]
        reduced = reduce_tensors("gradients", name, [join(m) for m in members], op, annotate)
        for group, like, joined in zip(groups.values(), members, reduced):
            for index, result in zip(group, split(joined, like)):
                results[index] = result
    return results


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
