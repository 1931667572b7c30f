"""Reads and writes what a Saver keeps besides variables, such as mutable tables."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, Graph, Operation, Tensor, tf
from graphsync.ops.lowering.graph_state import state_of


def listed(graph: Graph, saver: tf.train.Saver | None = None) -> list[Any]:
    """The saveable objects of the graph, and those that only the `saver` has been given."""
    given = [item for item in compat.saved_by(saver) if hasattr(item, "specs")]
    found = {
        id(item): item for item in [*graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS), *given]
    }
    return list(found.values())


def op_of(graph: Graph, saveable: Any) -> Operation:
    """The op of its resource, or else of what it saves."""
    op = _built(graph, saveable)[0][0].op
    return op.inputs[0].op if op.inputs else op


def is_iterator(saveable: object) -> bool:
    return "Iterator" in type(saveable).__name__ or "iterator_ops" in type(saveable).__module__


def read(sess: BaseSession, saveable: Any) -> list[np.ndarray]:
    return sess.run(_built(sess.graph, saveable)[0])


def write(sess: BaseSession, saveable: Any, values: Sequence[np.ndarray]) -> None:
    _, feeds, restore = _built(sess.graph, saveable)
    sess.run(restore, dict(zip(feeds, values)))


class _AccessOps(dict):
    """For the id of each saveable object of a graph: its tensors, feeds and restoring op."""


def _built(graph: Graph, saveable: Any) -> tuple[list[Tensor], list[Tensor], Operation]:
    built, key = state_of(graph).extra(_AccessOps), id(saveable)
    if key not in built:
        with compat.unfinalized(graph), tf.name_scope("graphsync_saveable"):
            tensors = [spec.tensor for spec in saveable.specs]
            with compat.placed_on(tensors[0].device):
                # Python has no form for a variant, such as an iterator's state.
                sent = [tf.io.serialize_tensor(t) if t.dtype == tf.variant else t for t in tensors]
                feeds = [tf.placeholder(tensor.dtype.base_dtype) for tensor in sent]
                values = [
                    tf.io.parse_tensor(fed, tf.variant) if tensor.dtype == tf.variant else fed
                    for fed, tensor in zip(feeds, tensors)
                ]
                built[key] = sent, feeds, tf.group(saveable.restore(values, None))
    return built[key]
