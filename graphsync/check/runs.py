"""Works out what each `Session.run` does, and shows it to the observer."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.check import own_work
from graphsync.compat import Graph, Operation, RunCall, Tensor, tf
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
    """One run of the script's, which has yet to be made."""

    def __init__(self, call: RunCall, plan: Plan, original: compat.Run) -> None:
        self.sess, self.plan = call.sess, plan
        self._call, self._original = call, original
        # What `make_and_sample` finds.
        self.inputs: dict[str, tuple[int, int]] = {}  # A digest of each input, and its rows.
        self.gradients: int | None = None  # A digest, unless they are all 0 or not finite.

    def blanks(self) -> list[Any]:
        """Results of the right types, for a run that is left out."""
        return list(map(_blank, self._call.fetches))

    def make(self) -> list[Any]:
        return self._original(self._call)

    def make_and_sample(self) -> list[Any]:
        """Makes the run, and notes digests of its inputs and its gradients."""
        call, taken, count = self._call, self.plan.inputs(), len(self._call.fetches)
        fetches = [*call.fetches, *taken, *self.plan.gradients()]
        results = self._original(call._replace(fetches=fetches))
        for tensor, value in [*zip(call.fed, call.feeds.values()), *zip(taken, results[count:])]:
            value = np.asarray(value)
            if value.ndim and value.size > 1:
                self.inputs[tensor.name] = digest(variables.checksum(value)), len(value)
        totals = np.array(results[count + len(taken) :])
        if np.isfinite(totals).all() and totals.any():
            self.gradients = digest(totals.tolist())
        return results[:count]


def _blank(tensor: Tensor) -> np.ndarray:
    shape = [length or 1 for length in tensor.shape.as_list()] if tensor.shape.ndims else []
    filling = b"" if tensor.dtype == tf.string else 0
    return np.full(shape, filling, tensor.dtype.as_numpy_dtype)[()]


def observed(observer: Callable[[Run], list[Any]], original: compat.Run) -> compat.Run:
    """Hands each run of a Session to the `observer`, which makes it or leaves it out."""

    def run(call: RunCall) -> list[Any]:
        if call.handle is not None or own_work.is_inside():
            return original(call)
        graph = call.sess.graph
        if not hasattr(graph, "_graphsync_plans"):
            graph._graphsync_plans = Cache(functools.partial(Plan, graph))
        return observer(Run(call, graph._graphsync_plans.get(call.ends, call.fed), original))

    return run
