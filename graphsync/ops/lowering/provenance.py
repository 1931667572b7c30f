"""Tells whether a gradient has been reduced already, from what it is computed from."""

from __future__ import annotations

import collections
import ctypes
import re
from typing import Any, Iterable, NamedTuple, Sequence

from graphsync.engine.request import Context, Request
from graphsync.ops.lowering.graph_state import state_of
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Tensor, tf

ALLREDUCE = "allreduce"  # The origin of what the user has reduced by hand.

_BACKPROP = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_PASS_THROUGH = {"CheckNumerics", "CheckNumericsV2", "Print"}  # Stateful, for their side effects.
_SHAPE_ONLY = {"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}


class Reduction:
    """One call of the reducer, and how often this worker has applied its results."""

    def __init__(self) -> None:
        self.updates = ctypes.c_int64()  # The native path reads it too.
        self.context = Context()  # Its list of variables.
        self.site: int | None = None  # The handle of one of its allreduces in the native path.

    def annotate(self, request: Request) -> Request:
        request.context, request.updates = self.context, self.updates.value
        return request


class Sources(NamedTuple):
    reduced: bool  # The reducer's results.
    allreduced: bool  # The results of `allreduce`.
    local: bool  # Anything that may differ between workers: variables, feeds, random numbers.
    backprop: bool  # Ops that `tf.gradients` built, and that no reduction has followed.


def _key(tensor: Tensor) -> tuple[Any, int]:
    return tensor.op, tensor.value_index


def mark(tensors: Iterable[Tensor], origin: Reduction | str) -> None:
    for tensor in tensors:
        if tf.executing_eagerly():
            tensor._graphsync_origin = origin
        else:
            state_of(tensor.graph).origins[_key(tensor)] = origin


def trace(tensors: Sequence[Tensor]) -> tuple[list[Sources], list[Reduction]]:
    """The sources of each tensor, and all the reductions among them."""
    if tf.executing_eagerly():
        origins = [getattr(tensor, "_graphsync_origin", None) for tensor in tensors]
        sources = [
            Sources(isinstance(o, Reduction), o == ALLREDUCE, o is None, False) for o in origins
        ]
        return sources, []
    users = collections.defaultdict(list)
    seeds: dict[str, list[Any]] = {field: [] for field in Sources._fields}
    reductions: dict[Reduction, None] = {}
    seen, stack = set(), list(tensors)
    while stack:
        tensor = stack.pop()
        key, op = _key(tensor), tensor.op
        if key in seen:
            continue
        seen.add(key)
        origin = state_of(tensor.graph).origins.get(key)
        if origin is not None:
            seeds["allreduced" if origin == ALLREDUCE else "reduced"].append(key)
            if origin != ALLREDUCE:
                reductions[origin] = None
            continue
        inputs = list(op.inputs)
        outer = tf_compat.captured_from(tensor) if op.type == "Placeholder" else None
        if outer is not None and tf_compat.is_graph_value(outer):
            inputs = [outer]
        elif op.type in _SHAPE_ONLY and inputs[0].shape.is_fully_defined():
            inputs = []
        elif op.type.startswith(("Placeholder", "PyFunc")) or (
            op.op_def.is_stateful and op.type not in _PASS_THROUGH
        ):
            seeds["local"].append(key)
        if _BACKPROP.search(op.name):
            seeds["backprop"].append(key)
        for source in inputs:
            users[_key(source)].append(key)
        stack += inputs
    reached = [_downstream(seeds[field], users) for field in Sources._fields]
    return [Sources(*(_key(t) in keys for keys in reached)) for t in tensors], list(reductions)


def _downstream(start: Sequence[Any], users: dict[Any, list[Any]]) -> set[Any]:
    reached, stack = set(start), list(start)
    while stack:
        fresh = set(users.get(stack.pop(), ())) - reached
        reached |= fresh
        stack += fresh
    return reached
