"""Weighted means: each gradient is multiplied by its part of all weights, and then summed."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import IndexedSlices, Tensor, tf
from graphsync.engine import reports
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import gradient as gradients
from graphsync.ops.lowering import lower, waiting
from graphsync.runtime.group import Group
from graphsync.training.gradients import Gradient
from graphsync.util import frames
from graphsync.util.errors import MismatchError

_BITS = 48  # A sum of so many different powers of two is exact in a float64.


def as_weight(weight: Tensor | float) -> Tensor:
    tensor = tf.convert_to_tensor(weight, dtype_hint=tf.float64)
    if tensor.shape.ndims or not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise ValueError(f"weight must be a scalar number, such as a count of rows: got {weight!r}")
    return tf.stop_gradient(tf.cast(tf.reshape(tensor, []), tf.float64))


def _flag(group: Group) -> np.ndarray:
    """This worker's bit, in floats.

    Summed over the workers, the bits tell whose weight was wrong.
    """
    words, place = np.zeros(1 + (group.size() - 1) // _BITS), group.place or 0
    words[place // _BITS] = 2.0 ** (place % _BITS)
    return words


def _error(group: Group, label: str, words: np.ndarray) -> MismatchError:
    ranks = [r for p, r in enumerate(group.ranks) if int(words[p // _BITS]) >> p % _BITS & 1]
    return MismatchError(
        f"the weight of {label} is negative or not finite on {reports.name_workers(ranks)}. "
        "A weight is a count, of rows or tokens say: 0 or more."
    )


def part_of_all(group: Group, weight: float, name: str | None) -> float:
    """This worker's weight as a share of all workers', at once and for a number."""
    if np.ndim(weight):
        raise ValueError(f"weight must be a scalar number, such as a count of rows: got {weight!r}")
    weight = float(weight)
    flag = _flag(group)
    given = [np.array(weight), np.zeros_like(flag) if 0 <= weight < np.inf else flag]
    total, words = lower.now(Allreduce(group, "sum", name, "weights"), given)
    if words.any():
        raise _error(group, frames.label_call("gradients", name), words)
    return weight / float(total) if weight else 0.0


def parts_of_all(group: Group, weights: Sequence[Tensor], name: str | None) -> list[Tensor]:
    """The weights of this worker's replicas, as shares of all workers'."""
    label = frames.label_call("gradients", name)
    with compat.placed_on(group.cpu_device):
        stacked = tf.stack(weights)
        is_wrong = ~tf.reduce_all((stacked >= 0) & (stacked < np.inf))
        given = [tf.reduce_sum(stacked), _flag(group) * tf.cast(is_wrong, tf.float64)]
        total, words = lower.lower(
            Allreduce(group, "sum", name and name + "/weights", "weights"), given
        )

        def refuse() -> Tensor:
            if tf.executing_eagerly():
                raise _error(group, label, words.numpy())
            (never,) = compat.python_op(
                lambda given: waiting.raise_in_graph(_error(group, label, given)),
                [words],
                [tf.float64],
            ).outputs
            return tf.reshape(never, [])

        total = tf.cond(tf.reduce_any(words > 0), refuse, lambda: total)
        return [tf.div_no_nan(weight, total) for weight in weights]


def note_in_backward_pass(group: Group, given: Sequence[Gradient], weight: Tensor) -> None:
    """Gives the weight to the collectives that these gradients have passed through."""
    values = [g.values if isinstance(g, IndexedSlices) else g for g in given if g is not None]
    if gradients.is_unweighable(values) and group.size() > 1:
        raise ValueError(
            "weight= cannot reach a gradient that passes through a collective in eager mode, or in "
            "a v2 cond or a loop. Move the collective out of there; or leave weight= out, and "
            "scale each worker's loss by its share."
        )
    if not tf.executing_eagerly():
        gradients.set_weight(
            [v for v in values if getattr(v, "graph", None) is weight.graph], weight
        )


def times(gradient: Gradient, factor: Tensor) -> Gradient:
    """The gradient times the factor.

    A factor of 0 drops a sparse gradient's rows, as an optimizer acts on rows of zeros too.
    """
    if not isinstance(gradient, IndexedSlices):
        return None if gradient is None else gradients.times(tf.convert_to_tensor(gradient), factor)
    rows = tf.size(gradient.indices) * tf.cast(tf.not_equal(factor, 0), tf.int32)
    values = gradients.times(gradient.values[:rows], factor)
    return IndexedSlices(values, gradient.indices[:rows], gradient.dense_shape)
