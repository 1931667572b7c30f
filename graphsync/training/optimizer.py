"""DistributedOptimizer."""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any, Callable, Iterable, Sequence

from graphsync.ops import variables
from graphsync.ops.lowering import provenance
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.training import backpressure, updates, weights, wrapping
from graphsync.training.accumulation import Accumulator
from graphsync.training.gradients import ReduceOptions, reduce_all, scaled, values_of
from graphsync.util import tf_compat
from graphsync.util.checks import check_whole
from graphsync.util.tf_compat import Operation, Tensor, Variable, tf

Method = Callable[..., Any]

# Each of these is a way of distributing training by itself.
_RIVALS = (
    "SyncReplicasOptimizer",
    "AGNOptimizer",
    "ElasticAverageOptimizer",
    "ModelAverageOptimizer",
)


class _Building(threading.local):
    is_applying = False  # An optimizer around this one has passed the gradients through it already.
    deferred: list[updates.Update] | None = None  # Those of a method that may add to its update.


class DistributedOptimizer(tf.train.Optimizer):
    """Makes an optimizer train on the gradients of all workers, each counted once.

    The optimizer's own methods and arguments keep working, and variables and slots keep the names
    they have without it. On ps variables it is synchronous: the update happens once, and the train
    op ends everywhere only after that.

    Args:
        optimizer: Any `tf.compat.v1.train.Optimizer`.
        op, compression, sparse_as_dense, weight, group: As for `reduce_gradients`.
        accumulate: It updates on every Nth run of the train op, from the mean of N gradients, and
            communicates only then. `global_step` counts the updates.

    Example:
        weight = tf.Variable(0.0)
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.5))
        train_op = optimizer.minimize(tf.square(weight - gs.rank()))
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train_op)
            assert sess.run(weight) == (gs.size() - 1) / 2
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        op: str = "mean",
        *,
        compression: str | None = None,
        sparse_as_dense: bool = False,
        weight: Any = None,
        accumulate: int = 1,
        group: Group | None = None,
    ) -> None:
        passes = check_whole("accumulate", accumulate, 1)
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(
                f"optimizer must be a tf.compat.v1.train.Optimizer instance, not {optimizer!r}. "
                "With another kind, pass the gradients through reduce_gradients."
            )
        inside = wrapping.inner_optimizers(optimizer)
        for name in {cls.__name__ for each in inside for cls in type(each).__mro__} & set(_RIVALS):
            raise TypeError(
                f"DistributedOptimizer replaces {name}: wrap the optimizer that you gave to it, "
                "and drop its hook"
            )
        ours = [each for each in inside if isinstance(each, DistributedOptimizer)]
        if op == "sum" and any(each._options.op != "sum" for each in ours):
            raise ValueError(
                'the optimizer averages its gradients already, so op="sum" would multiply them. '
                "Wrap it once."
            )
        if ours and (weight is not None or passes > 1 or group is not None):
            raise ValueError(
                "the optimizer is distributed already, so weight=, accumulate= and group= would do "
                "nothing here. Give them to the inner DistributedOptimizer."
            )
        # The base class is not initialised: with no state of our own, its methods and object
        # checkpoints find the wrapped optimizer's through __getattr__.
        self.__dict__.update(
            _wrapped=optimizer,
            _options=ReduceOptions(op, compression, sparse_as_dense, None, weight).checked(),
            _given_group=None if group is None else api.group_of(group),
            _passes=passes,
            _accumulator=Accumulator(passes),
            _is_due=None,
            _is_innermost=not ours,  # That one reduces, and the others pass its results on.
            _building=_Building(),
            _adopted=[],
            _computed_eagerly=False,
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":
            raise AttributeError(name)
        value = getattr(self._wrapped, name)
        is_own_method = inspect.ismethod(value) and not name.startswith("_")
        return functools.partial(self._call_own, name) if is_own_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        is_theirs = name not in vars(self) and name in vars(self._core())
        is_theirs = is_theirs and not hasattr(DistributedOptimizer, name)
        setattr(self._wrapped, name, value) if is_theirs else super().__setattr__(name, value)

    def _core(self) -> Any:
        """The first optimizer inside that is not one of ours."""
        core = vars(self).get("_wrapped", self)
        return core._core() if isinstance(core, DistributedOptimizer) and core is not self else core

    def get_name(self) -> str:
        return self._wrapped.get_name()

    def get_slot(self, *args: Any, **kwargs: Any) -> Variable:
        return self._wrapped.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._wrapped.get_slot_names(*args, **kwargs)

    def variables(self) -> list[Variable]:
        return self._wrapped.variables()

    def minimize(self, *args: Any, **kwargs: Any) -> Operation:
        """The wrapped optimizer's own `minimize`, on reduced gradients."""
        core = self._core()
        if type(core).minimize is tf.train.Optimizer.minimize:
            return super().minimize(*args, **kwargs)
        if core is not self._wrapped:
            return self._wrapped.minimize(*args, **kwargs)
        return self._call_own("minimize", *args, **kwargs)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Variable]]:
        """The wrapped optimizer's gradients, reduced. Clipping them clips the whole batch's."""
        return self._compute(self._wrapped.compute_gradients, *args, **kwargs)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
        *args: Any,
        reduced: bool | None = None,
        **kwargs: Any,
    ) -> Operation:
        """Reduces the gradients that have not been reduced yet, and applies all.

        Those that derive from `compute_gradients` or `reduce_gradients` alone are passed on.
        `reduced=True` passes all on, and `reduced=False` reduces all.
        """
        given = {"global_step": global_step, "name": name}
        if args:
            args = (*given.values(), *args)
        else:
            kwargs.update((key, value) for key, value in given.items() if value is not None)
        if self._building.is_applying:
            return self._wrapped.apply_gradients(grads_and_vars, *args, **kwargs)
        pairs = list(grads_and_vars)
        self._check_caller()
        return self._apply(self._wrapped.apply_gradients, pairs, *args, reduced=reduced, **kwargs)

    def _distributed_apply(
        self, distribution: Any, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Operation:
        """What TensorFlow's own wrappers, and old code, call in cross-replica context."""
        return self.apply_gradients(grads_and_vars, global_step, name)

    @property
    def _group(self) -> Group:
        """Looked up late, as a script may wrap its optimizer before `init`."""
        return api.group_of(self._given_group)

    # Computing.

    def _compute(self, compute: Method, *args: Any, **kwargs: Any) -> list[tuple[Any, Variable]]:
        self._adopt_caller()
        with backpressure.own_gradients(self._group, args, kwargs):
            pairs = list(compute(*args, **kwargs))
            gradients, owners = [gradient for gradient, _ in pairs], [owner for _, owner in pairs]
            self._computed_eagerly = tf.executing_eagerly()
            return list(zip(self._reduce(gradients, owners), owners))

    def _reduce(self, gradients: Sequence[Any], owners: Sequence[Variable]) -> list[Any]:
        if not self._is_innermost:
            return list(gradients)
        if tf_compat.loss_was_divided_by_replicas():
            gradients = [scaled(gradient, 1 / _replicas()) for gradient in gradients]
        return self._over_workers(gradients, owners, [True] * len(owners), even_if_reduced=False)

    def _over_workers(
        self,
        gradients: Sequence[Any],
        owners: Sequence[Variable],
        pending: Sequence[bool],
        even_if_reduced: bool = True,
    ) -> list[Any]:
        """Reduces those that are `pending`. The others are the same on all replicas and workers."""

        def reduce(given: Sequence[Any], options: ReduceOptions) -> list[Any]:
            if not any(pending):
                return [tf_compat.components(gradient)[0] for gradient in given]
            chosen = [gradient if wanted else None for gradient, wanted in zip(given, pending)]
            fresh = reduce_all(self._group, chosen, owners, options, even_if_reduced)
            return [
                new if wanted else tf_compat.components(old)[0]
                for new, old, wanted in zip(fresh, given, pending)
            ]

        def reduce_totals(totals: Sequence[Any], weight: Any) -> list[Any]:
            if weight is None:
                return reduce([scaled(total, self._passes) for total in totals], self._options)
            means = [
                weights.times(total, tf.div_no_nan(tf.ones_like(weight), weight))
                for total in totals
            ]
            return reduce(means, self._options._replace(weight=weight))

        if self._passes == 1:
            return reduce(gradients, self._options)
        if self._options.sparse_as_dense:
            gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
        if not even_if_reduced:
            flags = iter(
                provenance.settled([values_of(g) for g in gradients if g is not None], self._group)
            )
            pending = [gradient is not None and not next(flags) for gradient in gradients]
        weight = self._options.weight if any(pending) else None
        results, self._is_due = self._accumulator.add(
            self._group, gradients, owners, reduce_totals, weight
        )
        return results

    # The optimizers around and inside this one.

    def _adopt_caller(self) -> None:
        """Has an optimizer that wraps this one apply its gradients as if it were the inner one.

        Its own state, such as a loss scale, then moves exactly when the variables do.
        """
        outer = wrapping.outermost_caller(self, DistributedOptimizer)
        if outer is None or tf.distribute.has_strategy():
            return
        if not tf.executing_eagerly():
            state = filter(tf_compat.is_graph_value, wrapping.own_variables(outer))
            provenance.mark([variable.op.outputs[0] for variable in state], provenance.SHARED)
        if not any(vars(outer) is state for state in self._adopted):
            self._adopted.append(vars(outer))
            outer.apply_gradients = functools.partial(self._apply, outer.apply_gradients)

    def _check_caller(self) -> None:
        outer = wrapping.outermost_caller(self, DistributedOptimizer)
        if self._group.size() > 1 and any(map(variables.is_on_ps, wrapping.own_variables(outer))):
            raise ValueError(
                f"{type(outer).__name__} keeps state on a ps, which every worker would update. Put "
                "DistributedOptimizer outside it, or get the gradients from its compute_gradients."
            )

    def _call_own(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the wrapped optimizer, which may do more than apply gradients."""
        graph, calls = tf.get_default_graph(), []
        version, outer_deferred = graph.version, self._building.deferred

        def noting(through: Method) -> Method:
            return lambda *given, **named: calls.append(through) or through(*given, **named)  # type: ignore[func-returns-value]

        twin = wrapping.routed(self._wrapped, noting(self._compute), noting(self._apply))
        deferred = self._building.deferred = []
        try:
            built = getattr(twin, method)(*args, **kwargs)
        finally:
            self._building.deferred = outer_deferred
        if not (calls or method == "minimize") or self._group.size() == self._passes == 1:
            return built
        who = f"{type(self._wrapped).__name__}.{method}"
        if not calls:
            raise TypeError(
                f"{who} calls neither compute_gradients nor apply_gradients, so its gradients "
                "cannot be reduced. Pass them through graphsync.reduce_gradients in there."
            )
        if tf.executing_eagerly():
            return built
        ends = [end for end in tf.nest.flatten(built) if hasattr(end, "graph")]
        if self._passes > 1 and updates.writes_at_every_pass(ends, version):
            raise TypeError(
                f"{who} changes variables outside apply_gradients, and with accumulate= would do "
                "so at every pass. Move that into its apply_gradients."
            )
        early = updates.write_to_ps([update.all_in for update in deferred] or ends, version)
        if early is not None and self._passes == 1:
            raise TypeError(
                f"{who} writes to a ps ({early.name}) before or without apply_gradients, so every "
                "worker would do that. Make the write follow apply_gradients."
            )
        return updates.finish(self._group, built, deferred) if deferred else built

    # Applying.

    def _apply(
        self,
        apply: Method,
        grads_and_vars: Any,
        *args: Any,
        reduced: bool | None = None,
        **kwargs: Any,
    ) -> Operation:
        if reduced not in (None, True, False):
            raise TypeError(f"reduced must be True, False or None, not {reduced!r}")
        pairs = list(grads_and_vars)
        owners = [variable for _, variable in pairs]
        gradients = [_as_gradient(gradient, variable) for gradient, variable in pairs]
        if all(gradient is None for gradient in gradients):
            return apply(pairs, *args, **kwargs)  # It has the usual complaint.
        updates.are_on_ps([v for g, v in zip(gradients, owners) if g is not None])
        gradients = self._reduce_the_rest(gradients, owners, reduced)
        update = functools.partial(self._update, apply, gradients, owners, args, kwargs)
        is_due = self._find_schedule(gradients)
        if is_due is None:
            return update()
        step = args[0] if args else kwargs.get("global_step")
        earlier = tf.get_collection(tf.GraphKeys.TRAIN_OP)
        train_op = tf.group(tf.cond(is_due, lambda: tf.group(update()), lambda: self._skip(step)))
        tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)[:] = [*earlier, train_op]
        return train_op

    def _find_schedule(self, gradients: Sequence[Any]) -> Tensor | None:
        """Whether this pass updates. Each call of `compute_gradients` keeps a count of its own."""
        if self._passes == 1:
            return None
        found = provenance.schedule_of([values_of(g) for g in gradients if g is not None])
        return self._is_due if found is None else found

    def _skip(self, global_step: Variable | None) -> Operation:
        """What a pass does that does not update."""
        return tf.no_op()

    def _update(
        self,
        apply: Method,
        gradients: Sequence[Any],
        owners: Sequence[Variable],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Operation:
        group = self._group

        def in_replica() -> Operation:
            # Under a strategy apply_gradients sums over the replicas, so each hands in its share.
            shares = [scaled(g, _replicas() if self._is_innermost else 1) for g in gradients]
            was_applying, self._building.is_applying = self._building.is_applying, True
            try:
                return apply(list(zip(shares, owners)), *args, **kwargs)
            finally:
                self._building.is_applying = was_applying

        update = None
        if group.size() > 1 and self._is_innermost and not tf.executing_eagerly():
            update = updates.Update(group, gradients, owners)
            gradients = list(update.gradients)
        if tf.distribute.has_strategy() and tf.distribute.in_cross_replica_context():
            strategy = tf.distribute.get_strategy()
            built = strategy.group(strategy.extended.call_for_each_replica(in_replica))
        else:
            built = in_replica()  # On a ps too all workers build it, as they need the same slots.
        if update is None:
            return built
        if update.all_in is not None and self._building.deferred is not None and self._passes == 1:
            self._building.deferred.append(update)
            return built
        return updates.finish(group, built, [update])

    def _reduce_the_rest(
        self, gradients: Sequence[Any], owners: Sequence[Variable], reduced: bool | None
    ) -> list[Any]:
        pending = [gradient is not None and not reduced for gradient in gradients]
        if reduced is None:
            present = [index for index, wanted in enumerate(pending) if wanted]
            values = [values_of(gradients[index]) for index in present]
            sources, _ = provenance.trace(values, self._group)
            for index, source in zip(present, sources):
                pending[index] = self._needs_reducing(source, owners[index])
        is_accumulated = self._is_accumulated(gradients, pending)
        self._computed_eagerly = False
        if is_accumulated:
            return list(gradients)
        return self._over_workers(gradients, owners, pending)

    def _is_accumulated(self, gradients: Sequence[Any], pending: Sequence[bool]) -> bool:
        if self._passes == 1 or tf.executing_eagerly():
            return self._passes > 1 and self._computed_eagerly
        values = [values_of(gradient) for gradient in gradients if gradient is not None]
        is_accumulated = provenance.schedule_of(values) is not None
        if is_accumulated and any(pending):
            raise ValueError(
                "with accumulate=, the gradients must come either from compute_gradients and "
                "constants alone, or not from it at all. Add the other terms to the loss, or use "
                "tf.gradients."
            )
        return is_accumulated

    def _needs_reducing(self, source: provenance.Sources, owner: Variable) -> bool:
        own = source.local or source.backprop
        if source.reduced and not own:
            return False
        if self._options.op == "mean":
            return True  # The mean of equal values is that value.
        name = variables.name_of(owner)
        if tf.executing_eagerly():
            reduced_before = self._computed_eagerly
        else:  # A feed or an accumulator may hold what an earlier reduction gave.
            reduced_before = bool({name, None} & state_of().reduced_variables)
        if source.reduced or (
            not source.backprop and (source.allreduced or (own and reduced_before))
        ):
            raise ValueError(
                f"cannot tell whether the gradient of {name} has been summed over the workers "
                "already, and a second sum would multiply it. Pass reduced=True to "
                "apply_gradients if it has, or reduced=False if it is this worker's own."
            )
        return True


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _as_gradient(gradient: Any, variable: Variable) -> Any:
    first = tf_compat.components(gradient)[0]
    if first is not gradient or gradient is None or isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.convert_to_tensor(gradient, dtype_hint=variables.dtype_of(variable))
