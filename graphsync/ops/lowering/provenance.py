"""Tells whether a gradient has been reduced already, from what it is computed from."""

from __future__ import annotations

import collections
import ctypes
import re
from typing import Any, Iterable, NamedTuple, Sequence

from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime.group import Group
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, tf

SHARED = "shared"  # The origin of a variable that is known to be the same on all workers.

_BACKPROP = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_PASS_THROUGH = {"CheckNumerics", "CheckNumericsV2", "Print"}  # Stateful, for their side effects.
_SHAPE_ONLY = {"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}


class Reduction:
    """One call of the reducer or of a collective, and how often its results have been applied."""

    def __init__(self, group: Group | None = None, by_hand: Sequence[Tensor] | None = None) -> None:
        self.group = group
        self.by_hand = by_hand  # The inputs, if the script has called a collective itself.
        self.updates = ctypes.c_int64()  # The native path reads it too.
        self.given: Sequence[Tensor] = by_hand or ()  # What it reduces.
        self.ops: list[Any] = []
        self.variables: list[Any] = []  # Those that it trains.
        self.is_due: Tensor | None = None  # If it reduces on some passes only: whether on this.
        self.checksums: Any = None  # Of those variables, and the step at which they were taken.

    def covers(self, group: Group | None) -> bool:
        """What a smaller group has reduced is, to a larger one, still each worker's own."""
        if group is None or self.group in (None, group):
            return True
        return self.group is not None and set(group.ranks) <= set(self.group.ranks)


class Sources(NamedTuple):
    reduced: bool  # The reducer's results.
    allreduced: bool  # The results of a collective that the script has called.
    local: bool  # Anything that may differ between workers: variables, feeds, random numbers.
    backprop: bool  # Ops that `tf.gradients` built, and that no reduction has followed.


def is_backprop(op: Operation) -> bool:
    return bool(_BACKPROP.search(op.name))


def _key(tensor: Tensor) -> tuple[Any, int]:
    return tensor.op, tensor.value_index


def mark(tensors: Iterable[Tensor], origin: Reduction | str) -> None:
    for tensor in tensors:
        if tf.executing_eagerly():
            tensor._graphsync_origin = origin
        else:
            state_of(tensor.graph).origins[_key(tensor)] = origin


def _origin(tensor: Tensor) -> Any:
    return state_of(tensor.graph).origins.get(_key(tensor))


def settled(tensors: Sequence[Tensor], group: Group) -> list[bool]:
    """For each: whether it is a gradient that has been reduced, by the reducer or by hand."""
    if not tf.executing_eagerly() and not any(state_of(t.graph).origins for t in tensors):
        return [False] * len(tensors)
    sources, reductions = trace(tensors, group)
    given = [tensor for reduction in reductions for tensor in reduction.by_hand or ()]
    were_gradients = any(source.backprop for source in trace(given)[0])
    return [
        (s.reduced or (s.allreduced and were_gradients)) and not (s.local or s.backprop)
        for s in sources
    ]


def schedule_of(tensors: Sequence[Tensor]) -> Tensor | None:
    """If they have been accumulated: whether this pass is the last."""
    return next((r.is_due for r in trace(tensors)[1] if r.is_due is not None), None)


def is_reduced_gradient(tensors: Sequence[Tensor], group: Group) -> bool:
    """Whether one of them comes from the reducer alone."""
    if not tf.executing_eagerly() and not state_of().reduced_variables:
        return False
    return any(s.reduced and not (s.local or s.backprop) for s in trace(tensors, group)[0])


def sources_of(op: Operation) -> list[Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def ancestors(ends: Iterable[Any], seen: set[Operation] | None = None) -> set[Operation]:
    """These ops, or tensors' ops, and all that they need. It skips `seen`, and extends it."""
    seen = set() if seen is None else seen
    found, stack = set(), [getattr(end, "op", end) for end in ends]
    while stack:
        op = stack.pop()
        if op not in seen:
            seen.add(op)
            found.add(op)
            stack += sources_of(op)
    return found


def trace(
    tensors: Sequence[Tensor], group: Group | None = None
) -> tuple[list[Sources], list[Reduction]]:
    """The sources of each tensor, and all the reductions among them."""
    if tf.executing_eagerly():
        origins = [getattr(tensor, "_graphsync_origin", None) for tensor in tensors]
        kinds = [
            ("reducer" if origin.by_hand is None else "by hand")
            if origin and origin.covers(group)
            else None
            for origin in origins
        ]
        sources = [Sources(k == "reducer", k == "by hand", k is None, False) for k in kinds]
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
        origin = _origin(tensor)
        if isinstance(origin, Reduction) and not origin.covers(group):
            seeds["local"].append(key)
        elif isinstance(origin, Reduction):
            seeds["reduced" if origin.by_hand is None else "allreduced"].append(key)
            reductions[origin] = None
        if origin is not None or (op.type == "ReadVariableOp" and _origin(op.inputs[0]) == SHARED):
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
        if is_backprop(op) and not tensor.dtype.is_integer:
            seeds["backprop"].append(key)
        for source in inputs:
            users[_key(source)].append(key)
        stack += inputs
    reached = [downstream(seeds[field], users) for field in Sources._fields]
    return [Sources(*(_key(t) in keys for keys in reached)) for t in tensors], list(reductions)


def downstream(start: Sequence[Any], users: dict[Any, list[Any]]) -> set[Any]:
    reached, stack = set(start), list(start)
    while stack:
        fresh = set(users.get(stack.pop(), ())) - reached
        reached |= fresh
        stack += fresh
    return reached
