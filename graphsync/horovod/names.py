"""Horovod's rule for what pairs with what: the op's full name in its graph."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.compat import tf


def op_name(
    kind: str, name: str | None, tensors: Sequence[Any] = (), ignore_scope: bool = False
) -> str:
    """The given name, or else one made from the tensors' names; under the current name scope."""
    if tf.executing_eagerly():
        return name or f"Horovod{kind}"
    ends = dict.fromkeys(tensor.name for tensor in [*tensors[:1], *tensors[-1:]])
    scope = "" if ignore_scope else tf.get_default_graph().get_name_scope() or ""
    return (scope and scope + "/") + (name or "_".join([f"Horovod{kind}", *ends]))
