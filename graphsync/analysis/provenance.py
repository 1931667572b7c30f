"""Tells whether a tensor is local, reduced or mixed, from what it is computed from.

The results of reductions carry a mark. Constants and trained variables are the same on all workers,
so arithmetic with them leaves a tensor reduced. Anything else with state, and any feed, may differ.
So may a constant that the forward pass uses too: it can be the worker's own data.
"""

from __future__ import annotations

import ctypes
from typing import Any, Iterable, NamedTuple, Sequence, Tuple

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import Graph, Operation, Tensor, Variable, tf

LOCAL, REDUCED, MIXED = "local", "reduced", "mixed"

_NO_STATE = {"CheckNumerics", "CheckNumericsV2", "Print", "ReadVariableOp", "ResourceGather"}
_SHAPE_ONLY = {"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}
# The bits that say what a tensor is computed from. Each reduction has a higher one.
_OPAQUE, _WEIGHT, _FORWARD, _SYNC, _FIRST_REDUCTION = (1 << n for n in range(5))


_Key = Tuple[Operation, int]  # A tensor's op and port. Tensors themselves cannot always be hashed.


class Reduction:
    """One sync of gradients, or one collective that the script has called."""

    def __init__(
        self, group: Any, by_hand: str | None = None, given: Sequence[Tensor] = ()
    ) -> None:
        self.group, self.given = group, given
        self.by_hand = by_hand  # The collective's operation.
        self.ops: list[Any] = []  # Its collectives in a graph, each an `identity.Op`.
        self.variables: list[Variable] = []  # Those whose gradients it reduces, if it is told.
        self.updates = ctypes.c_int64()  # How often it has been applied. The native path reads it.
        self.awaits_sync = False  # Several replicas have it, and a plain optimizer would sum them.
        # For sharding: by the op of each dense result, what it is reduced from; and how.
        self.sources: dict[Operation, Tensor] = {}
        self.options: Any = None  # The `Options` of the sync.
        # For the barrier after an update on a ps: that update.
        self.update: Sequence[Operation | Tensor] = ()
        self.is_due: Tensor | None = None  # If it reduces on some passes only: whether on this.

    def covers(self, group: Any) -> bool:
        """Whether it spans that group. To a larger one, its results are still each worker's own."""
        return group is None or set(group.ranks) <= set(self.group.ranks)


class Provenance(NamedTuple):
    kind: str
    reductions: Sequence[Reduction]  # The nearest ones.
    is_opaque: bool  # It depends on a feed, on a variable that is not trained, or the like.
    is_from_model: bool  # It depends on the weights or on the forward pass, as a gradient does.

    @property
    def synced(self) -> list[Reduction]:
        return [reduction for reduction in self.reductions if reduction.by_hand is None]


class Marks:
    """The marks that the reductions of one graph have left on their results."""

    def __init__(self) -> None:
        self.reductions: dict[_Key, Reduction] = {}
        self.same: set[Operation] = set()  # Untrained variables that never differ between workers.
        self.in_branches: list[tuple[int, Reduction]] = []  # With the version at which they came.


def marks_of(graph: Graph) -> Marks:
    if not hasattr(graph, "_graphsync_marks"):
        graph._graphsync_marks = Marks()
    return graph._graphsync_marks


def mark(tensors: Iterable[Tensor], reduction: Reduction) -> None:
    for tensor in tensors:
        if tf.executing_eagerly():
            tensor._graphsync_reduction = reduction
        else:
            marks_of(tensor.graph).reductions[_key(tensor)] = reduction
    outermost = compat.outermost_graph()
    if outermost is not tf.get_default_graph():
        marks_of(outermost).in_branches.append((outermost.version, reduction))


def reductions_by_op(graph: Graph) -> dict[Operation, Reduction]:
    """The reduction behind each marked op. A v2 cond or loop stands for the ops inside it."""
    marks = marks_of(graph)
    holders = ancestry.holders(graph, [version for version, _ in marks.in_branches])
    found = {op: pair[1] for op, pair in zip(holders, marks.in_branches) if op is not None}
    return {**found, **{op: reduction for (op, _), reduction in marks.reductions.items()}}


def syncs_among(graph: Graph, ops: set[Operation]) -> list[Reduction]:
    """The syncs of gradients that a run of these ops makes, in the order of their building."""
    marked = reductions_by_op(graph)
    found = {marked[op] for op in ops & set(marked)}
    syncs = [each for each in found if each.by_hand is None and each.ops]
    return sorted(syncs, key=lambda each: each.ops[0].record.place)


def has_marks() -> bool:
    """Whether anything that is built here could be reduced."""
    return tf.executing_eagerly() or any(marks_of(g).reductions for g in compat.nested_graphs())


def allow_drift(variable: Variable) -> None:
    variable._graphsync_may_drift = True


def may_drift(variable: Variable) -> bool:
    return getattr(variable, "_graphsync_may_drift", False)


def of(
    tensors: Sequence[Tensor], group: Any = None, weights: Iterable[Variable] = ()
) -> list[Provenance]:
    """Each tensor's provenance, as the `group` sees it.

    `weights` are trained variables, besides those in the graph's collection.
    """
    if tensors and not compat.is_graph_value(tensors[0]):
        return [_of_eager(tensor, group) for tensor in tensors]
    if not tensors:
        return []
    collected = tensors[0].graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    flow = _Flow(group, [*weights, *collected])
    flow.trace(tensors)
    flow.find_forward([t for t in tensors if _depends_on_forward(flow.bits[_key(t)])])
    return [flow.provenance(tensor) for tensor in tensors]


def _of_eager(tensor: Tensor, group: Any) -> Provenance:
    """An eager tensor does not know its sources, so only a mark on itself counts."""
    reduction = getattr(tensor, "_graphsync_reduction", None)
    if reduction is not None and reduction.covers(group):
        return Provenance(REDUCED, [reduction], False, False)
    return Provenance(LOCAL, [], True, False)


def _depends_on_forward(bits: int) -> bool:
    """Whether a tensor with these bits needs `find_forward`. Most gradients do not."""
    return not bits & _WEIGHT or (bits >= _FIRST_REDUCTION and not bits & _OPAQUE)


def _key(tensor: Tensor) -> _Key:
    return tensor.op, tensor.value_index


class _Flow:
    """Spreads the bits from the sources of some tensors to the tensors themselves."""

    def __init__(self, group: Any, weights: Sequence[Variable]) -> None:
        self._group = group
        self._weights = {
            _identity(getattr(copy, "handle", None), copy): (
                _WEIGHT | _OPAQUE if may_drift(weight) else _WEIGHT
            )
            for weight in filter(compat.is_variable, weights)
            for copy in compat.components(weight)
        }
        self._reductions: dict[Reduction, int] = {}
        self._inputs: dict[_Key, list[_Key]] = {}
        self.bits: dict[_Key, int] = {}

    def provenance(self, tensor: Tensor) -> Provenance:
        bits = self.bits[_key(tensor)]
        found = [reduction for reduction, bit in self._reductions.items() if bits & bit]
        kind = LOCAL
        if found:
            kind = MIXED if bits & (_OPAQUE | _FORWARD) else REDUCED
        return Provenance(kind, found, bool(bits & _OPAQUE), bool(bits & (_WEIGHT | _FORWARD)))

    def trace(self, tensors: Iterable[Tensor]) -> None:
        fresh, stack = [], list(tensors)
        while stack:
            tensor = stack.pop()
            key = _key(tensor)
            if key not in self.bits:
                self.bits[key], inputs = self._look_at(tensor)
                self._inputs[key] = list(map(_key, inputs))
                fresh.append(key)
                stack += inputs
        self._spread(fresh)

    def _look_at(self, tensor: Tensor) -> tuple[int, list[Tensor]]:
        """The tensor's own bits, and the tensors from which it takes more."""
        op, marks = tensor.op, marks_of(tensor.graph)
        reduction = marks.reductions.get(_key(tensor))
        if reduction is not None and reduction.covers(self._group):
            bit = self._reductions.setdefault(reduction, _FIRST_REDUCTION << len(self._reductions))
            return (bit | _SYNC if reduction.by_hand is None else bit), []
        if reduction is not None:
            return _OPAQUE | _FORWARD, []
        if op.type in ancestry.VARIABLES:
            return 0 if op in marks.same else self._weights.get(op, _OPAQUE), []
        if op.type == "Placeholder":
            outer = compat.captured_from(tensor)
            if outer is not None and compat.is_graph_value(outer):
                return 0, [outer]
            is_constant = outer is not None and outer.dtype != tf.resource
            return _OPAQUE if is_constant else self._weights.get(id(outer), _OPAQUE), []
        if op.type in _SHAPE_ONLY and op.inputs[0].shape.is_fully_defined():
            return 0, []
        is_opaque = op.type.startswith(("Placeholder", "PyFunc")) or op.op_def.is_stateful
        return (_OPAQUE if is_opaque and op.type not in _NO_STATE else 0), list(op.inputs)

    def _spread(self, keys: list[_Key]) -> None:
        """Gives each tensor the bits of its inputs.

        Only loops and nested graphs need a second pass.
        """
        keys.sort(key=lambda key: compat.serial_number(key[0]))
        has_changed = True
        while has_changed:
            has_changed = False
            for key in keys:
                bits = before = self.bits[key]
                for source in self._inputs[key]:
                    bits |= self.bits[source]
                self.bits[key], has_changed = bits, has_changed or bits != before

    def find_forward(self, tensors: Sequence[Tensor]) -> None:
        """Flags those of their sources that the forward pass also combines with the weights."""
        region, stack = set(), list(map(_key, tensors))
        while stack:
            key = stack.pop()
            if key not in region:
                region.add(key)
                stack += self._inputs[key]
        ops, uses = {op for op, _ in region}, []
        for key in region:
            tensor = key[0].outputs[key[1]]
            is_variable = ancestry.origin(tensor).type in ancestry.VARIABLES
            is_weight = is_variable or tensor.op.type == "ReadVariableOp"
            if tensor.dtype.is_floating and not is_weight and not self.bits[key] & _SYNC:
                for user in tensor.consumers():
                    if user not in ops and not ancestry.is_write(user):
                        uses += [(key, t) for t in user.outputs[:1] if t.dtype.is_floating]
        self.trace(result for _, result in uses)
        for key, result in uses:
            if self.bits[_key(result)] & (_WEIGHT | _SYNC) == _WEIGHT:
                self.bits[key] |= _FORWARD
        self._spread(list(region))


def _identity(handle: Tensor | None, variable: Variable) -> Operation | int:
    """What `_look_at` finds of a variable: its op, or the id of its eager handle."""
    return id(handle) if isinstance(handle, compat.EagerTensor) else variable.op
