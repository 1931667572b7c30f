"""Adasum: between a sum, for gradients that are orthogonal, and a mean, for those that agree."""

from __future__ import annotations

from typing import Sequence

import graphsync as gs
from graphsync.compat import Tensor, tf


def adasum(tensors: Sequence[Tensor], name: str, group: gs.Group) -> list[Tensor]:
    """Every worker gathers all values, and combines neighbours in pairs until one is left."""
    results = []
    gathered = gs.allgather([tensor[None] for tensor in tensors], name=name, group=group)
    for tensor, everyone in zip(tensors, gathered):
        parts = tf.unstack(tf.stop_gradient(everyone), group.size())
        while len(parts) > 1:
            parts = [*map(_pair, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
        results.append(tf.cast(parts[0], tensor.dtype.base_dtype))
    return results


def _pair(first: Tensor, second: Tensor) -> Tensor:
    """Each loses half of its projection on the other."""
    a, b = tf.cast(first, tf.float64), tf.cast(second, tf.float64)
    overlap = tf.reduce_sum(a * b) / 2
    a, b = (each * (1 - tf.div_no_nan(overlap, tf.reduce_sum(each * each))) for each in (a, b))
    return a + b
