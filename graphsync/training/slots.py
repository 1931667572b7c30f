"""Slots that are sharded over the workers, and the runs that read or write them.

The optimizer's own variable keeps its name, shape and collections, so every Saver lists it. But
during training it is empty, and each worker has its share of the elements in a second variable.
"""

from __future__ import annotations

import enum
import functools
import threading
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.analysis.provenance import Reduction
from graphsync.compat import BaseSession, Graph, Operation, RunCall, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.allgather import Allgather, gather_from_active
from graphsync.ops.broadcast import Broadcast, blank, send_object
from graphsync.ops.lowering import lower, runs
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.ops.lowering.identity import Op
from graphsync.ops.reducescatter import bounds
from graphsync.runtime.group import Group
from graphsync.training import drift
from graphsync.util.base_errors import SetupError

_KIND = "gather_slots"


def gather_slots(sess: BaseSession) -> None:
    """Makes the slots of `shard=True` whole on every worker, until the next step. All call it.

    Example:
        weight = tf.Variable([0.0, 0.0])
        optimizer = gs.DistributedOptimizer(tf.train.MomentumOptimizer(1.0, 0.9), shard=True)
        train_op = optimizer.minimize(weight * [1.0, 2.0])
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train_op)
            gs.gather_slots(sess)
            assert list(sess.run(optimizer.get_slot(weight, "momentum"))) == [1, 2]
    """
    if not hasattr(sess, "run"):
        raise TypeError(f"sess must be a Session, not {sess!r}")
    found = of(sess.graph)
    if found is not None:
        found.gather(compat.raw_session(sess), keeps=True)


def of(graph: Graph) -> ShardedSlots | None:
    return state_of(graph).observers.get(ShardedSlots)


def own_part(group: Group, tensor: Tensor | Variable, length: int) -> Tensor:
    """This worker's share of the tensor's `length` elements, in one line."""
    first, end = bounds(length, group.rank(), group.size())
    return tf.slice(tf.reshape(tensor, [-1]), [first], [end - first])


def variable_like(op: Operation, value: Tensor, **options: Any) -> Variable:
    """A new variable of the same kind as the variable `op`, which is in no collection."""
    name, is_resource = f"{op.name}/share", op.type == "VarHandleOp"
    with tf.name_scope(None), compat.placed_on(op.device):
        return tf.Variable(
            value, trainable=False, collections=[], name=name, use_resource=is_resource, **options
        )


def link_of(variable: Variable) -> Tensor:
    """The handle or the reference that an op takes to change the variable."""
    return variable.op.outputs[0]


def replace(link: Tensor, value: Tensor) -> Operation:
    """Assigns a value of any shape."""
    if link.dtype == tf.resource:
        return tf.raw_ops.AssignVariableOp(resource=link, value=value)
    return tf.assign(link, value, validate_shape=False).op


class Slot:
    """One of an optimizer's variables, this worker's share of it, and the ops between the two."""

    def __init__(self, group: Group, whole: Variable) -> None:
        self.whole, self.dtype = whole, variables.dtype_of(whole)
        length = whole.shape.num_elements()
        first, end = bounds(length, group.rank(), group.size())
        filling = _filling(whole.initial_value)
        with compat.placed_on(whole.device):
            start = tf.zeros([], self.dtype) if filling is None else filling
            self.share = variable_like(whole.op, tf.fill([end - first], start))
            self.fed = tf.placeholder(self.dtype)
            self.assign = replace(link_of(whole), self.fed)
            self.split = replace(
                link_of(self.share), compat.copy_of(own_part(group, whole, length))
            )
        self.initialize_whole = whole.initializer
        if filling is not None:  # So the whole never takes memory.
            compat.set_initializer(whole, self.share.initializer)


def _filling(value: Tensor) -> Tensor | None:
    """The value of every element, if they are built alike."""
    if value.op.type == "Fill":
        return value.op.inputs[1]
    found: Any = tf.get_static_value(value) if value.op.type == "Const" else None
    is_uniform = found is not None and (found == found.flat[0]).all()
    return tf.constant(found.flat[0], value.dtype) if is_uniform else None


class _Where(enum.Enum):
    """Where a Session has the value of a slot."""

    IN_SHARES = "each worker has its share, and the optimizer's variable is empty"
    IN_INITIALIZER = "the shares have just been initialized, and the optimizer's variable has not"
    IN_WHOLE = "the optimizer's variable has been written, and the shares are stale"
    IN_BOTH = "the optimizer's variable and the shares agree"


_WHOLE = (_Where.IN_WHOLE, _Where.IN_BOTH)


class _Use(NamedTuple):
    """What a kind of run does."""

    reads: list[Slot]
    writes: list[Slot]
    initializes: list[Slot]
    gathers: list[Op]  # For each sharded update in it, an all-gather.
    sets_weights: bool  # Outside a sharded update, as an initializer or a restore does.
    adjusts_weights: bool  # Outside a sharded update, and starting from their old values.


class _Thread(threading.local):
    makes_own_run = False  # One that moves values between the slots and their shares.


class _Values:
    """What one Session holds."""

    def __init__(self) -> None:
        self.places: dict[Slot, _Where] = {}  # A slot that is not here is IN_SHARES.
        self.may_differ = True  # Whether the weights have been set since the last step.
        self.checksums: drift.Checksums = {}  # Of the weights, before they were set.


class ShardedSlots(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.slots: dict[Operation, Slot] = {}
        self._gathers: dict[Operation, Op] = {}  # By an op of each update.
        self._weights: dict[Operation, Variable] = {}
        self._reductions: list[Reduction] = []
        self._uses = runs.Cache(self._look_at)
        self._thread = _Thread()
        self._is_wanted = False
        self._lock = threading.RLock()  # A step must not empty what another thread is saving.

    def add_update(
        self, end: Operation, gather: Op, weights: Sequence[Variable], counted: Sequence[Reduction]
    ) -> None:
        """Registers a sharded update.

        Any worker can use `gather` to have all of them meet after the step.
        """
        self._gathers[end], gather.is_watched = gather, True
        self._weights.update((weight.op, weight) for weight in weights)
        self._reductions += counted
        self._uses = runs.Cache(self._look_at)

    def ask(self) -> None:
        """Asks for whole slots on this worker after the next step."""
        self._is_wanted = True

    def are_whole(self, sess: BaseSession) -> bool:
        return len(self._values(sess).places) == len(self.slots)

    def gather(self, sess: BaseSession, keeps: bool) -> None:
        """Makes the slots whole on each worker that `keeps` them. All call it together."""
        places = self._values(sess).places
        with self._lock:
            self._split(sess, [slot for slot in places if places[slot] is _Where.IN_WHOLE])
            for batch in variables.batches([*self.slots.values()], _size_of):
                shares = variables.read(sess, [slot.share for slot in batch])
                joined = lower.now(Allgather(self.group, None, _KIND), shares, key=_KIND)
                if keeps:
                    shaped = [v.reshape(s.whole.shape.as_list()) for s, v in zip(batch, joined)]
                    self._assign(sess, batch, shaped)
                    places.update(dict.fromkeys(batch, _Where.IN_BOTH))

    def copy_from(self, root: int, sess: BaseSession, chosen: Sequence[Variable]) -> None:
        """Gives the `chosen` slots the root's values. All workers call it together."""
        group, places, wanted = self.group, self._values(sess).places, {v.op for v in chosen}
        slots = [slot for op, slot in self.slots.items() if op in wanted]
        theirs = send_object(group, list(map(places.get, slots)), root, _KIND)
        pairs = list(zip(slots, theirs))
        if group.rank() != root:
            sess.run([s.share.initializer for s, place in pairs if place is _Where.IN_INITIALIZER])
        whole = [slot for slot, place in pairs if place in _WHOLE]
        for batch in variables.batches(whole, _size_of):
            if group.rank() == root:
                values = variables.read(sess, [slot.whole for slot in batch])
            else:
                values = [blank(s.dtype.as_numpy_dtype, s.whole.shape.as_list()) for s in batch]
            values = lower.now(Broadcast(group, root, _KIND), values)
            if group.rank() != root:
                self._assign(sess, batch, values)
                self._split(sess, batch)
                self._empty(sess, batch)

    def reroute(self, run: compat.Run) -> compat.Run:
        return run if self._thread.makes_own_run else functools.partial(self._run, run)

    def _run(self, run: compat.Run, call: RunCall) -> list[Any]:
        sess = call.sess
        use, values = self._uses.get(call.ends), self._values(sess)
        if use.sets_weights and not values.may_differ:
            values.may_differ, values.checksums = True, self._checksums(sess)
        if use.adjusts_weights:
            for reduction in self._reductions:
                reduction.updates.value += 1  # The next reduction compares that count.
        if use.gathers:
            return self._step(use, sess, functools.partial(run, call))
        if not (use.reads or use.writes or use.initializes):
            return run(call)
        with self._lock:
            for slot in use.reads:
                if slot not in values.places:
                    raise _refusal(slot)
            fresh = [slot for slot in use.reads if values.places[slot] is _Where.IN_INITIALIZER]
            unsized = {  # The assignment to a ref variable checks the shape that it has now.
                slot: np.empty(slot.whole.shape.as_list(), slot.dtype.as_numpy_dtype)
                for slot in [*fresh, *use.writes]
                if link_of(slot.whole).dtype != tf.resource
                if values.places.get(slot) not in _WHOLE
            }
            self._assign(sess, list(unsized), list(unsized.values()))
            self._run_own(sess, [slot.initialize_whole for slot in fresh])
            values.places.update(dict.fromkeys(fresh, _Where.IN_BOTH))
            results = run(call)
            self._empty(sess, use.initializes)
            values.places.update(dict.fromkeys(use.initializes, _Where.IN_INITIALIZER))
            values.places.update(dict.fromkeys(use.writes, _Where.IN_WHOLE))
            return results

    def _step(self, use: _Use, sess: BaseSession, run: Callable[[], list[Any]]) -> list[Any]:
        """Makes a run that has a sharded update."""
        if use.reads or use.writes:
            raise _refusal([*use.reads, *use.writes][0])
        values, changed = self._values(sess), {}
        if values.places:
            with self._lock:
                self._split(sess, [s for s, at in values.places.items() if at is _Where.IN_WHOLE])
                self._empty(sess, list(values.places))
        if values.may_differ:  # The all-gather would make one model of their parts, and hide that.
            now = self._checksums(sess)
            changed = {key: now[key] for key in now if now[key] != values.checksums.get(key)}
        if changed or self._is_wanted:
            for gather in use.gathers:
                # The workers notice only a difference, so each asks with a number of its own.
                gather.record.asks_for_check = 1 + self.group.rank()
        results = run()
        if any(gather.is_check_due for gather in use.gathers):
            self._meet(sess, changed)
        elif changed:
            return results  # With accumulate=, most passes do not update.
        values.may_differ = False
        return results

    def _meet(self, sess: BaseSession, changed: drift.Checksums) -> None:
        """Compares the weights that were set before the step.

        It gathers the slots if any worker asks.
        """
        for gather in self._gathers.values():
            gather.is_check_due, gather.record.asks_for_check = False, 0
        is_wanted, self._is_wanted = self._is_wanted, False
        wishes, tables = zip(*gather_from_active(self.group, (is_wanted, changed), _KIND, _KIND))
        differing = drift.differing(tables, "as it was")
        if differing and self.group.job_wide.checks_drift:
            drift.stop_job(self.group, next(iter(differing.values())).name)
        if any(wishes):
            self.gather(sess, is_wanted)

    def _values(self, sess: BaseSession) -> _Values:
        holder: Any = self if self.group.device else sess  # A server's variables outlive a Session.
        if not hasattr(holder, "_graphsync_slots"):
            holder._graphsync_slots = _Values()
        return holder._graphsync_slots

    def _checksums(self, sess: BaseSession) -> drift.Checksums:
        return drift.checksums(sess, list(self._weights.values()))

    def _run_own(
        self,
        sess: BaseSession,
        ops: Sequence[Operation],
        feeds: dict[str, np.ndarray] | None = None,
    ) -> None:
        if ops:
            self._thread.makes_own_run = True
            try:
                sess.run(ops, feeds)
            finally:
                self._thread.makes_own_run = False

    def _assign(
        self, sess: BaseSession, slots: Sequence[Slot], values: Sequence[np.ndarray]
    ) -> None:
        feeds = {slot.fed.name: value for slot, value in zip(slots, values)}
        self._run_own(sess, [slot.assign for slot in slots], feeds)

    def _split(self, sess: BaseSession, slots: Sequence[Slot]) -> None:
        self._run_own(sess, [slot.split for slot in slots])
        self._values(sess).places.update(dict.fromkeys(slots, _Where.IN_BOTH))

    def _empty(self, sess: BaseSession, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self._values(sess).places.pop(slot, None)
        self._assign(sess, slots, [np.empty(0, slot.dtype.as_numpy_dtype) for slot in slots])

    def _look_at(self, ends: Sequence[Operation | Tensor]) -> _Use:
        ops = ancestry.ancestors(ends)
        written = [(op, ancestry.written_by(op)) for op in ops if ancestry.is_write(op)]
        targets = {variable for _, variable in written}
        fetched = {end.op for end in ends if isinstance(end, tf.Tensor)}
        gathers = [gather for end, gather in self._gathers.items() if end in ops]
        changes = [] if gathers else [op for op, variable in written if variable in self._weights]
        return _Use(
            reads=[slot for op, slot in self.slots.items() if op in fetched or ops & _readers(op)],
            writes=[slot for op, slot in self.slots.items() if op in targets],
            initializes=[slot for slot in self.slots.values() if slot.share.initializer in ops],
            gathers=gathers,
            sets_weights=not all(map(ancestry.is_relative, changes)),
            adjusts_weights=any(map(ancestry.is_relative, changes)),
        )


def _readers(variable: Operation) -> set[Operation]:
    link = variable.outputs[0]
    return {
        op
        for op in link.consumers()
        if op.type not in ("IsVariableInitialized", "VarIsInitializedOp")
        if op.type not in ("Assign", "AssignVariableOp") or op.inputs[1] is link
    }


def _size_of(slot: Slot) -> int:
    return variables.size_of(slot.whole)


def _refusal(slot: Slot) -> SetupError:
    return SetupError(
        f"{variables.name_of(slot.whole)} is sharded, and this run would miss the other workers' "
        "shares of it. Call graphsync.gather_slots(sess) on every worker first, and then save or "
        "fetch it in a run that does not train."
    )
