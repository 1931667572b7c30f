"""Works out what each `Session.run` does, and shows it to the observer."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.check import own_work
from graphsync.engine.request import digest
from graphsync.ops import variables
from graphsync.ops.lowering import provenance
from graphsync.ops.lowering.graph_state import state_of
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Operation, Tensor, Variable, tf

_INPUT_OPS = ("IteratorGetNext", "QueueDequeue", "Unstage")
_MOST_PLANS = 256  # Some scripts build a new op for every run.
_SAMPLES = 4  # Of a reduction's gradients.

observer: Any = None  # It is called with the run, and with a function that goes on with it.


class Plan:
    """What the runs with certain fetches and feeds do."""

    def __init__(self, graph: Any, ends: Sequence[Any], fed: Sequence[Tensor]) -> None:
        self._graph, self._fed = graph, {tensor.op for tensor in fed if len(tensor.op.outputs) == 1}
        self.ops = provenance.ancestors(ends, set(self._fed))
        state, everything = state_of(graph), graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        owners = {part.op: v for v in everything for part in tf_compat.components(v)}
        initializers = {tf_compat.components(variable)[0].initializer for variable in everything}
        self.loaded: list[Variable] = []  # Those that it initialises or restores.
        self.updates: list[tuple[Variable, Operation]] = []
        for op in sorted(
            (o for o in self.ops if variables.WRITE.match(o.type)), key=tf_compat.serial_number
        ):
            variable = owners.get(_origin(op.inputs[0]))
            if variable is not None and (
                op in initializers or _origin(op.inputs[-1]).type.startswith("Restore")
            ):
                self.loaded.append(variable)
            elif variable is not None:
                self.updates.append((variable, op))
        found = [origin for (op, _), origin in state.origins.items() if op in self.ops]
        self.reductions = list(
            dict.fromkeys(r for r in found if isinstance(r, provenance.Reduction))
        )
        trained = set(map(id, graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)))
        self.counters = [  # Old Keras leaves its counter trainable.
            (variable, op)
            for variable, op in self.updates
            if variable.shape.ndims == 0 and variable.op.name not in state.reduced_variables
        ]
        self.updates = [(variable, op) for variable, op in self.updates if id(variable) in trained]
        self.is_training = any(r.by_hand is None for r in self.reductions) or any(
            "Apply" in op.type or provenance.is_backprop(op) for op in self.ops if self.updates
        )

    def inputs(self) -> list[Tensor]:
        """The batches that it takes from an iterator or a queue."""
        ops = sorted(
            (op for op in self.ops if op.type.startswith(_INPUT_OPS)), key=tf_compat.serial_number
        )
        usable = [t for op in ops for t in op.outputs if t.dtype not in (tf.variant, tf.resource)]
        return list(filter(self._can_fetch, usable))

    def gradients(self) -> list[Tensor]:
        """A few numbers that stand for this worker's own gradients."""
        built = state_of(self._graph).built
        for reduction in self.reductions:
            given = list(filter(self._can_fetch, reduction.given))
            if ("sample", reduction) not in built:
                chosen = [g for g in given if g.dtype.is_floating][:: len(given) // _SAMPLES + 1]
                is_gradient = reduction.by_hand is None or any(
                    s.backprop for s in provenance.trace(chosen)[0]
                )
                with tf_compat.unfinalized(self._graph), tf.name_scope("graphsync_sample"):
                    built["sample", reduction] = list(map(_magnitude, chosen * is_gradient))
        return [total for reduction in self.reductions for total in built["sample", reduction]]

    def _can_fetch(self, tensor: Tensor) -> bool:
        return tensor.op in self.ops and not tf_compat.is_in_control_flow(tensor.op)


def _magnitude(gradient: Tensor) -> Tensor:
    with tf.device(gradient.device):
        return tf.reduce_sum(tf.abs(tf.cast(gradient, tf.float64)))


def _origin(tensor: Tensor) -> Operation:
    op = tensor.op
    while op.type in ("Identity", "Switch", "RefSwitch", "Enter", "RefEnter", "Reshape"):
        op = op.inputs[0].op
    return op


class Run:
    def __init__(
        self,
        sess: Any,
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
        fed = [(_tensor(self.sess.graph, key), value) for key, value in self._feeds.items()]
        for tensor, value in [*fed, *zip(tensors, results[count:])]:
            value = np.asarray(value)
            if value.ndim and value.size > 1:
                self.inputs[tensor.name] = digest(variables.checksum(value)), len(value)
        totals = np.array(results[count + len(tensors) :])
        if np.isfinite(totals).all() and totals.any():
            self.gradients = digest(totals.tolist())
        return results[:count]


def _tensor(graph: Any, key: Any) -> Tensor:
    """A feed's key is a name, a tensor or a reference to one."""
    return graph.as_graph_element(key.deref() if hasattr(key, "deref") else key)


def plan_of(graph: Any, ends: Sequence[Any], fed: Sequence[Any] = ()) -> Plan:
    plans = state_of(graph).built.setdefault("plans", {})
    tensors = [_tensor(graph, each) for each in fed]
    key = (*map(id, ends), None, *map(id, tensors))
    if key not in plans:
        if len(plans) > _MOST_PLANS:
            plans.clear()
        plans[key] = Plan(graph, ends, tensors)
    return plans[key]


def _observe(sess: Any, targets: Any, fetches: Any, feeds: Any, go: Callable[..., Any]) -> Any:
    """`go` makes the run, with a list of further fetches."""
    if own_work.is_inside():
        return go([])
    run = Run(sess, plan_of(sess.graph, [*targets, *fetches], feeds), fetches, feeds, go)
    return observer(run, run.go)


def do_run(
    original: Any, sess: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
) -> Any:
    def go(more: list[Tensor]) -> list[Any]:
        return original(sess, handle, targets, fetches + more, feeds, *rest)

    return _observe(sess, targets, fetches, feeds, go) if handle is None else go([])


def make_callable(
    original: Any, sess: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
) -> Any:
    """With feeds, TensorFlow's own goes through `run`. Without, it would go unseen."""
    own = original(sess, fetches, feed_list, accept_options)
    return functools.partial(sess.run, fetches, None) if feed_list is None else own


def callable_from_options(original: Any, sess: Any, options: Any) -> Any:
    """This is how Keras runs a graph."""
    plain, find = original(sess, options), sess.graph.as_graph_element
    connected = [find(pair.from_tensor).op for pair in options.tensor_connection]
    targets, fetches = [*map(find, options.target), *connected], list(map(find, options.fetch))

    def call(*values: Any, **kwargs: Any) -> Any:
        def go(more: list[Tensor]) -> list[Any]:
            if not more:
                return plain(*values, **kwargs)
            wider = copy.deepcopy(options)
            wider.fetch.extend(tensor.name for tensor in more)
            return original(sess, wider)(*values, **kwargs)

        return _observe(sess, targets, fetches, dict(zip(options.feed, values)), go)

    return call
