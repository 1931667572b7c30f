"""Horovod's rule for what pairs with what: the op's full name in its graph."""

from __future__ import annotations

from typing import Sequence

from graphsync.compat import IndexedSlices, Tensor, tf


def op_name(
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor | IndexedSlices] = (),
    ignore_scope: bool = False,
) -> str:
    """The given name, or else one made from the tensors' names; under the current name scope."""
    if tf.executing_eagerly():
        return name or f"Horovod{kind}"
    ends = dict.fromkeys(tensor.name for tensor in [*tensors[:1], *tensors[-1:]])
    scope = "" if ignore_scope else tf.get_default_graph().get_name_scope() or ""
    name = name or "_".join([f"Horovod{kind}", *ends])
    return f"{scope}/{name}" if scope else name
