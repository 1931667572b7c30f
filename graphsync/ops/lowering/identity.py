"""Which collective pairs with which.

An op pairs by its name, or else by its graph, and then by its order among those that share that.
An order can be an accident, as in a loop over a set, so each op also has traits: the lines that
built it, and the names of what it is computed from. Partners may differ in those. But if the
workers have the same traits in different orders, the ops are refused.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import re
import threading
from typing import Any, Dict, Hashable, List, Mapping, NamedTuple, Sequence, Tuple

from graphsync import compat
from graphsync.compat import Tensor, Variable
from graphsync.engine import reports
from graphsync.engine.request import Request, ShareObject, digest
from graphsync.native.path import OpRecord
from graphsync.ops import variables
from graphsync.ops.lowering import waiting
from graphsync.ops.lowering.collective import Collective
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime.group import Group
from graphsync.util import frames
from graphsync.util.errors import MismatchError, RunError

_MOST_ANCESTORS = 32
_LEAVES = ("Placeholder", "PlaceholderWithDefault", "VariableV2", "VarHandleOp")
Key = Tuple[int, int]


class Op:
    """One collective in a graph."""

    def __init__(self, collective: Collective, tensors: Sequence[Tensor]) -> None:
        self.collective, self.group, name = collective, collective.group, collective.name
        self.state = state = state_of().part(self.group)
        self.label = frames.label_call(collective.kind, name)
        self.in_dataset = compat.is_in_dataset()
        if compat.is_in_parallel_dataset():
            raise ValueError(
                f"{self.label} is in a parallel tf.data function, whose elements run in any order, "
                "so each worker would send a different one. Drop num_parallel_calls, or apply the "
                "collective to what the iterator gives."
            )
        if self.in_dataset:
            self.label += " of a dataset"
        if state.serial is None:
            state.serial = next(self.group.pairing.graph_serials)
        if name is None and state.record.number < 0:
            state.record.number = next(self.group.pairing.graph_numbers)
        state.names[name] += 1
        reduction = collective.reduction
        self._counts_updates = reduction is not None and reduction.by_hand is None
        # A name that the stand-in makes from a tensor's may hold a counter, which is only an order.
        stem = name and re.sub(r"_\d+(?=:\d)", "", name)
        self.kind = (stem, collective.operation, [tensor.dtype.name for tensor in tensors])
        self.traits = _traits(tensors, reduction.variables if reduction else ())
        self.record = OpRecord(
            graph=ctypes.pointer(state.record),
            place=digest((name, state.names[name])),
            is_named=name is not None,
            context=collective.context.signature,
            hint=digest((self.traits, name and state.serial)),
            updates=ctypes.pointer(reduction.updates if reduction else ctypes.c_int64()),
        )
        self._element, self.fallbacks = (0.0, 0), waiting.Pending(0)
        self.is_watched = self.is_check_due = False  # See training/drift.py.
        state.ops.append(self)
        state_of().ops.append(self)
        if reduction is not None:
            reduction.ops.append(self)

    def key(self) -> Key:
        """What the op pairs by. It may change, with its graph's number, until it first runs."""
        return -1 if self.record.is_named else self.state.record.number, self.record.place

    def count_post(self, step_id: float) -> None:
        """Counts a request that is made through Python. The native path counts its own."""
        self.record.posts += 1
        if not self.in_dataset:
            self.state.step_id = step_id

    def fill_in(self, request: Request, step_id: float, iteration: Sequence[int] = ()) -> Request:
        """Gives a request this op's key, label and counts."""
        record = self.record
        request.key, request.label, request.step_id = (*self.key(), *iteration), self.label, step_id
        request.hint, request.examine = (record.hint, record.asks_for_check), self._examine
        request.is_ambiguous, request.steps = record.overlapped, record.posts - 1
        if self._counts_updates:
            request.updates = record.updates[0]
        if self.in_dataset:
            # An iterator keeps the step id of the run that has initialised it.
            self._element = step_id, self._element[1] + 1 if self._element[0] == step_id else 0
            request.context = request.context.plus("dataset element", self._element[1])
            request.is_prefetched = True
        else:
            request.failed_runs = self.group.engine.failed_runs
        return request

    def _examine(self, share: ShareObject) -> RunError | None:
        """Finds out why the workers' hints differ, and returns an error if the ops are no partners.

        All workers call it together. Partners end with one hint, so once is enough.
        """
        own = self.record.hint, self.record.asks_for_check, self.is_watched
        hints, wishes, watched = zip(*share(own))
        if len(set(hints)) > 1:
            error = self._examine_order(share)
            if error is not None:
                return error
        if any(wishes):
            self.record.asks_for_check, self.is_check_due = 0, all(watched)
        return None

    def _examine_order(self, share: ShareObject) -> RunError | None:
        listings = share(self._listing())
        crossed = [_crossed(listings[0], other) for other in listings[1:]]
        suspects = set().union(*crossed)
        for op in list(self.state.ops):
            key = op.key()
            if key not in suspects and all(
                key in each and each[key][0].is_here for each in listings
            ):
                op.record.hint = listings[0][key][0].hint
        if self.key() in suspects:
            return MismatchError(
                reports.crossed(
                    self.group.engine.members, [each[self.key()][0].label for each in listings]
                )
            )
        return None

    def _listing(self) -> Listing:
        """The ops under each key: first this graph's, and then those of other graphs in use."""
        listing: Listing = {}
        states = [
            s
            for s in list(self.group.pairing.graphs)
            if s is not self.state and s.serial is not None
        ]
        for state in [self.state, *states]:
            ops = list(state.ops)
            is_twin = any(op.key() in listing for op in ops)
            if not is_twin or compat.has_open_session(state.graph):
                for op in ops:
                    fields = (op.kind, op.traits, op.record.hint, op.label, state.serial)
                    listing.setdefault(op.key(), []).append(Listed(*fields, state is self.state))
        return listing


class Listed(NamedTuple):
    """What a worker tells the others of one op."""

    kind: tuple[str | None, str, list[str]]  # Its name, its operation and its dtypes.
    traits: tuple[int | None, ...]
    hint: int
    label: str
    serial: Any
    is_here: bool


Listing = Dict[Key, List[Listed]]


def _traits(tensors: Sequence[Tensor], owners: Sequence[Variable]) -> tuple[int | None, ...]:
    """Digests of how these tensors were built, from the most telling to the least.

    None says nothing, as of the zeros in a one-hot sum.
    """
    ancestors = list(dict.fromkeys(tensor.op for tensor in tensors[:_MOST_ANCESTORS]))
    for op in ancestors:
        fresh = [source.op for source in op.inputs if source.op not in ancestors]
        ancestors += fresh[: _MOST_ANCESTORS - len(ancestors)]
    stems = [variables.without_counters(op.name) for op in ancestors]
    leaves = [op.name for op in ancestors if op.type in _LEAVES] + [v.name for v in owners]
    names = [tensor.name for tensor in tensors]
    lines, thread = digest(list(frames.user_lines())), digest(threading.current_thread().name)
    if stems and stems[0].rpartition("/")[2].startswith("zeros"):
        return lines, None
    return lines, digest(stems), digest(leaves), digest(names), thread


def _crossed(ours: Listing, theirs: Listing) -> set[Key]:
    """The keys under which two workers have ops that each has elsewhere too."""
    suspects, edges = set(), {}
    for key in ours.keys() & theirs.keys():
        mine, other = ours[key][0], theirs[key][0]
        if _are_crossed_twins(ours[key], theirs[key]):
            suspects.add(key)
        for depth, (a, b) in enumerate(zip(mine.traits, other.traits)):
            if a != b:
                if mine.kind == other.kind and None not in (a, b):
                    same = (repr(mine.kind), mine.traits[:depth])
                    edges[key] = (same, a), (same, b)
                break
    # Spare ops shift names along a chain. Only a change of order closes a cycle.
    return suspects | _on_cycles(edges)


def _are_crossed_twins(ours: list[Listed], theirs: list[Listed]) -> bool:
    """Whether two workers have swapped the ops of a name that several graphs have."""
    if ours[0].traits != theirs[0].traits:
        return all(
            any(op.traits == b[0].traits for op in a) for a, b in [(ours, theirs), (theirs, ours)]
        )
    earlier = [sum(op.serial < ops[0].serial for op in ops) for ops in (ours, theirs)]
    return (
        len(ours) == len(theirs)
        and earlier[0] != earlier[1]
        and ours[0].is_here
        and theirs[0].is_here
    )


def _on_cycles(edges: Mapping[Key, tuple[Hashable, Hashable]]) -> set[Key]:
    """The edges that lie on or between cycles. It peels off those from a source or to a sink."""
    at: list[dict[Any, set[Key]]] = [collections.defaultdict(set), collections.defaultdict(set)]
    for key, side in itertools.product(edges, (0, 1)):
        at[side][edges[key][side]].add(key)
    left, nodes = set(edges), [node for edge in edges.values() for node in edge]
    while nodes:
        node = nodes.pop()
        if not (at[0][node] and at[1][node]):
            for key in at[0][node] | at[1][node]:
                left.discard(key)
                for side, end in enumerate(edges[key]):
                    at[side][end].discard(key)
                    nodes.append(end)
    return left


def examine_threads(group: Group, request: Request, share: ShareObject) -> RunError | None:
    """Looks for a mismatch among unnamed immediate calls that come from different threads."""
    names, labels, busy = zip(*share((request.hint, request.label, frames.busy_threads())))
    if None not in names and any(set(names) <= set(running) for running in busy):
        # The refusal ends different ones on different workers, and the rest are no partners.
        group.pairing.racing_threads.update(names)
    if None in names or not group.pairing.racing_threads.intersection(names):
        return None
    members = group.engine.members
    sides = members.sides([f"{label} from {name}" for label, name in zip(labels, names)])
    return MismatchError(
        f"workers disagree on {labels[0]}: the calls come from different threads\n{sides}\n"
        "Immediate calls pair in the order of calling. Make them from one thread, or build an op "
        "for each thread, with a name= of its own."
    )
