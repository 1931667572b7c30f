"""Works out what each `Session.run` does, and shows it to the observer."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.check import own_work
from graphsync.compat import BaseSession, Graph, Operation, Tensor, tf
from graphsync.engine.request import digest
from graphsync.ops import variables
from graphsync.ops.lowering.runs import Cache
from graphsync.training import graph_checks

_SAMPLES = 4  # Of a reduction's gradients.


def takes_gradients(reduction: provenance.Reduction) -> bool:
    given = provenance.of(reduction.given) if reduction.by_hand else ()
    return reduction.by_hand is None or any(found.is_from_model for found in given)


class Plan:
    """What the runs with certain fetches and feeds do."""

    def __init__(
        self, graph: Graph, ends: Sequence[Operation | Tensor], fed: Sequence[Tensor]
    ) -> None:
        self._graph, self.ops = graph, ancestry.ancestors(ends, ancestry.cut_by(fed))
        writes = sorted(filter(ancestry.is_write, self.ops), key=compat.serial_number)
        self.loads = any(not ancestry.is_relative(op) for op in writes)  # Or restores.
        self.updates = graph_checks.trace_updates(graph, writes)
        marked = provenance.reductions_by_op(graph)
        self.reductions = list(dict.fromkeys(marked[op] for op in marked if op in self.ops))
        self.is_training = any(r.by_hand is None for r in self.reductions) or any(
            "Apply" in op.type or found.is_from_model or found.reductions
            for _, op, found in self.updates
        )
        self._samples: list[Tensor] | None = None

    def inputs(self) -> list[Tensor]:
        """The batches that it takes from an iterator or a queue."""
        return ancestry.batches_taken(self.ops)

    def gradients(self) -> list[Tensor]:
        """A few numbers that stand for this worker's own gradients."""
        if self._samples is None:
            self._samples = []
            for reduction in filter(takes_gradients, self.reductions):
                given = [g for g in reduction.given if self._can_fetch(g) and g.dtype.is_floating]
                with compat.unfinalized(self._graph), tf.name_scope("graphsync_sample"):
                    self._samples += map(_magnitude, given[:: len(given) // _SAMPLES + 1])
        return self._samples

    def _can_fetch(self, tensor: Tensor) -> bool:
        return tensor.op in self.ops and not compat.is_in_control_flow(tensor.op)


def _magnitude(gradient: Tensor) -> Tensor:
    with tf.device(gradient.device):
        return tf.reduce_sum(tf.abs(tf.cast(gradient, tf.float64)))


class Run:
    def __init__(
        self,
        sess: BaseSession,
        plan: Plan,
        fetches: Sequence[Tensor],
        feeds: dict[Any, Any],
        go: Callable[[list[Tensor]], list[Any]],
    ) -> None:
        self.sess, self.plan, self._feeds, self._go = sess, plan, feeds, go
        self._fetches, self.wants_sample = fetches, False
        # A digest of each input, and its rows; and one of the gradients, unless they say nothing.
        self.inputs: dict[str, tuple[int, int]] = {}
        self.gradients: int | None = None

    def blanks(self) -> list[Any]:
        """Results of the right types, for a run that is left out."""
        shapes = [
            [n or 1 for n in t.shape.as_list()] if t.shape.ndims else [] for t in self._fetches
        ]
        fills = [b"" if tensor.dtype == tf.string else 0 for tensor in self._fetches]
        return [
            np.full(s, f, t.dtype.as_numpy_dtype)[()]
            for s, f, t in zip(shapes, fills, self._fetches)
        ]

    def go(self) -> list[Any]:
        if not self.wants_sample:
            return self._go([])
        tensors, sums = self.plan.inputs(), self.plan.gradients()
        results = self._go([*tensors, *sums])
        count = len(results) - len(tensors) - len(sums)
        fed = [(compat.fed_tensor(key), value) for key, value in self._feeds.items()]
        for tensor, value in [*fed, *zip(tensors, results[count:])]:
            value = np.asarray(value)
            if value.ndim and value.size > 1:
                self.inputs[tensor.name] = digest(variables.checksum(value)), len(value)
        totals = np.array(results[count + len(tensors) :])
        if np.isfinite(totals).all() and totals.any():
            self.gradients = digest(totals.tolist())
        return results[:count]


def observed(observer: Any, original: compat.Run) -> compat.Run:
    """The observer is called with each `Run`, and with a function that goes on with it."""

    def run(
        sess: BaseSession, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
    ) -> Any:
        def go(more: list[Tensor]) -> list[Any]:
            return original(sess, handle, targets, fetches + more, feeds, *rest)

        if handle is not None or own_work.is_inside():
            return go([])
        if not hasattr(sess.graph, "_graphsync_plans"):
            sess.graph._graphsync_plans = Cache(functools.partial(Plan, sess.graph))
        fed = list(map(compat.fed_tensor, feeds))
        plan = sess.graph._graphsync_plans.get([*targets, *fetches], fed)
        each = Run(sess, plan, fetches, feeds, go)
        return observer(each, each.go)

    return run
