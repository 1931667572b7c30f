"""Has `tf.data` iterators go on after a restart, by skipping the batches that were taken before."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import BaseSession, Graph, Operation, RunCall, Tensor, tf
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.runtime.group import Group


class Positions(NamedTuple):
    rows: dict[str, int]  # By iterator: those that all workers have taken.
    skips: list[int] | None  # The counts of the script's own `skip`s, if the graph tells them.


class _Use(NamedTuple):
    """What a kind of run does."""

    takes: list[Operation]
    resets: list[str]
    trains: bool


class Iterators(runs.Observer):
    serves_one_worker = True

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        # After a restart, a script may initialize an iterator again for the epoch that it was in.
        # With a State it may as well be for the next one.
        self.goes_on_after_reset = False
        self._taken: collections.Counter[str] = collections.Counter()
        self._to_skip: dict[str, int] = {}
        self._were_reset: set[str] = set()
        self._uses = runs.Cache(self._look_at)
        self._skipping = threading.local()

    def positions(self) -> Positions:
        taken = self._taken + collections.Counter(self._to_skip)
        if not taken:
            return Positions({}, None)
        rows = self._rows_of_a_step()
        return Positions({name: taken[name] * rows for name in taken}, _skips(self.state.graph))

    def resume(self, positions: Positions) -> None:
        """Has the iterators skip to these positions, when they are next used.

        A script whose own `skip` differs from launch to launch finds its place by itself.
        """
        if positions.skips is not None and positions.skips == _skips(self.state.graph):
            rows = self._rows_of_a_step()
            wanted = {name: count // rows for name, count in positions.rows.items()}
            self._to_skip = dict(collections.Counter(wanted) - self._taken)
            self._were_reset = set()

    def _rows_of_a_step(self) -> int:
        """The rows that all workers together take in a step.

        Only its ratio between two launches matters, so any of the script's datasets will do.
        """
        batching = [op for op in self.state.graph.get_operations() if "BatchDataset" in op.type]
        for op in batching:
            names = [arg.name for arg in op.op_def.input_arg]
            if names[1:2] == ["batch_size"]:
                return self.group.size() * int(tf.get_static_value(op.inputs[1]) or 1)
        return self.group.size()

    def _look_at(self, ends: Sequence[Operation | Tensor]) -> _Use:
        ops = ancestry.ancestors(ends)
        trained = {v.op for v in self.state.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
        trains = any(ancestry.is_write(op) and ancestry.written_by(op) in trained for op in ops)
        trains |= not ops.isdisjoint(provenance.reductions_by_op(self.state.graph))
        takes = [op for op in ops if op.type.startswith("IteratorGetNext")]
        takes = [op for op in takes if not compat.is_in_control_flow(op)]
        if not trains:  # A fed handle may then be that of the test data.
            takes = [op for op in takes if "FromStringHandle" not in op.inputs[0].op.type]
        resets = [op.inputs[1].op.name for op in ops if op.type == "MakeIterator"]
        return _Use(takes, resets, trains)

    def before(self, call: RunCall) -> None:
        if not self._to_skip or vars(self._skipping):
            return
        use = self._uses.get(call.ends)
        for op in use.takes:
            name = _iterator_of(op)
            count = self._to_skip.pop(name, 0)
            if name not in self._were_reset or (self.goes_on_after_reset and use.trains):
                self._skip(call.sess, op, count, call.feeds_by_name())

    def _skip(
        self, sess: BaseSession, op: Operation, count: int, feeds: dict[str, np.ndarray]
    ) -> None:
        handles = {t.name for each in ancestry.ancestors([op]) for t in each.inputs}
        own_feeds = {name: value for name, value in feeds.items() if name in handles}
        self._skipping.is_on = True
        try:
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for _ in range(count):
                    sess.run(op, own_feeds)
        finally:
            del self._skipping.is_on

    def after(self, call: RunCall, has_failed: bool) -> None:
        use = self._uses.get(call.ends)
        for name in use.resets:
            self._taken.pop(name, None)
            self._were_reset.add(name)
        for name in map(_iterator_of, use.takes):
            self._taken[name] = 0 if has_failed else self._taken[name] + 1


def _iterator_of(take: Operation) -> str:
    return take.inputs[0].op.name


def _skips(graph: Graph) -> list[int] | None:
    ops = [op for op in graph.get_operations() if op.type == "SkipDataset"]
    counts = [tf.get_static_value(op.inputs[1]) for op in ops]
    return None if any(count is None for count in counts) else list(map(int, counts))
