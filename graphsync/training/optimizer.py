"""The wrapper that makes an optimizer train on the gradients of all workers."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Iterable

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import IndexedSlices, Method, Operation, Variable, tf
from graphsync.ops import variables
from graphsync.training import backpressure, updates, wrapping
from graphsync.training.gradients import Gradient, scaled
from graphsync.training.options import options_of
from graphsync.training.sync import GradientSync

# Each of these is a way of distributing training by itself.
_RIVALS = (
    "SyncReplicasOptimizer",
    "AGNOptimizer",
    "ElasticAverageOptimizer",
    "ModelAverageOptimizer",
)


class DistributedOptimizer(compat.CrossReplicaOptimizer):
    """Makes an optimizer train on the gradients of all workers, each counted once.

    The optimizer's own methods and arguments keep working, and variables and slots keep the names
    they have without it. On ps variables it is synchronous: the update happens once, and the train
    op ends everywhere only after that.

    Args:
        optimizer: Any `tf.compat.v1.train.Optimizer`.
        op, compression, sparse_as_dense, weight, group: As for `reduce_gradients`.
        accumulate: It updates on every Nth run of the train op, from the mean of N gradients, and
            communicates only then. `global_step` counts the updates.
        shard: Each worker keeps and updates one share of the slots. The weights are the same.

    Example:
        weight = tf.Variable(0.0)
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.5))
        train_op = optimizer.minimize(tf.square(weight - gs.rank()))
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train_op)
            assert sess.run(weight) == (gs.size() - 1) / 2
    """

    def __init__(self, optimizer: tf.train.Optimizer, op: str = "mean", **options: Any) -> None:
        given = options_of("DistributedOptimizer", op, options, "name")
        self._wrap(optimizer, GradientSync(given))
        if not self._is_innermost and (
            given.weight is not None or given.accumulate > 1 or given.group or given.shard
        ):
            raise ValueError(
                "the optimizer is distributed already, so weight=, accumulate=, group= and shard= "
                "would do nothing here. Give them to the inner DistributedOptimizer."
            )

    def _wrap(self, optimizer: tf.train.Optimizer, sync: GradientSync) -> None:
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(
                f"optimizer must be a tf.compat.v1.train.Optimizer instance, not {optimizer!r}. "
                "With another kind, pass the gradients through reduce_gradients."
            )
        inside = wrapping.inner_optimizers(optimizer)
        rivals = {cls.__name__ for each in inside for cls in type(each).__mro__} & set(_RIVALS)
        if rivals:
            raise TypeError(
                f"DistributedOptimizer replaces {min(rivals)}: wrap the optimizer that you gave to "
                "it, and drop its hook"
            )
        ours = [each for each in inside if isinstance(each, DistributedOptimizer)]
        if sync.options.op == "sum" and any(each._sync.options.op != "sum" for each in ours):
            raise ValueError(
                'the optimizer averages its gradients already, so op="sum" would multiply them. '
                "Wrap it once."
            )
        if ours and sync.options.group is None:
            sync.options = sync.options._replace(group=ours[0]._sync.options.group)
        # The base class is not initialised: with no state of our own, its methods and object
        # checkpoints find the wrapped optimizer's through __getattr__.
        self.__dict__.update(
            _wrapped=optimizer,
            _sync=sync,
            _is_innermost=not ours,  # That one reduces, and the others pass its results on.
            _adopted=[],
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":
            raise AttributeError(name)
        value = getattr(self._wrapped, name)
        is_own_method = inspect.ismethod(value) and not name.startswith("_")
        return functools.partial(self._call_own, name) if is_own_method else value

    def __setattr__(self, name: str, value: object) -> None:
        is_theirs = name not in vars(self) and name in vars(self._core())
        is_theirs = is_theirs and not hasattr(DistributedOptimizer, name)
        if is_theirs:
            setattr(self._wrapped, name, value)
        else:
            super().__setattr__(name, value)

    def _core(self) -> tf.train.Optimizer:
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
            # Gradients may wait for a sharded update only if nobody else can fetch them.
            is_hidden = (
                type(self._wrapped).compute_gradients is tf.train.Optimizer.compute_gradients
            )
            own = backpressure.own_gradients(self._sync.group, args, kwargs)
            with own if self._sync.options.shard and is_hidden else contextlib.nullcontext():
                with self._sync.summing_repeats(is_hidden and self._sums_repeats_first()):
                    return super().minimize(*args, **kwargs)
        if core is not self._wrapped:
            return self._wrapped.minimize(*args, **kwargs)
        return self._call_own("minimize", *args, **kwargs)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Gradient, Variable]]:
        """The wrapped optimizer's gradients, reduced. Clipping them clips the whole batch's."""
        return self._compute(self._wrapped.compute_gradients, *args, **kwargs)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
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
        if self._sync.is_entered:  # An optimizer around this one has passed them through it.
            return self._wrapped.apply_gradients(grads_and_vars, *args, **kwargs)
        self._check_caller()
        apply = self._wrapped.apply_gradients
        with self._sync.summing_repeats(self._sums_repeats_first()):
            return self._apply(apply, grads_and_vars, *args, reduced=reduced, **kwargs)

    def _sums_repeats_first(self) -> bool:
        """Whether nothing sees a sparse gradient before the optimizer has summed its rows."""
        methods = self.compute_gradients, self.apply_gradients
        own = DistributedOptimizer.compute_gradients, DistributedOptimizer.apply_gradients
        is_plain = tuple(getattr(method, "__func__", None) for method in methods) == own
        return is_plain and compat.sums_repeated_rows_first(self._wrapped)

    def _compute(
        self, compute: Method, *args: Any, **kwargs: Any
    ) -> list[tuple[Gradient, Variable]]:
        self._adopt_caller()
        own = backpressure.own_gradients(self._sync.group, args, kwargs)
        # A sharded update does not run the all-reduces that the gradients would wait for.
        with backpressure.holding_back(None) if self._sync.options.shard else own:
            pairs = list(compute(*args, **kwargs))
            if not self._is_innermost and self._sync.options.accumulate == 1:
                return pairs
            # Under an Estimator, the loss has been divided by the replicas already.
            is_divided = self._is_innermost and compat.loss_was_divided_by_replicas()
            divisor = 1 / _replicas() if is_divided else 1
            gradients = [scaled(gradient, divisor) for gradient, _ in pairs]
            owners = [owner for _, owner in pairs]
            return list(zip(self._sync.reduce(gradients, owners), owners))

    def _apply(
        self,
        apply: Method,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        *args: Any,
        reduced: bool | None = None,
        **kwargs: Any,
    ) -> Operation:
        pairs = list(grads_and_vars)
        owners = [variable for _, variable in pairs]
        if all(gradient is None for gradient, _ in pairs):
            return apply(pairs, *args, **kwargs)  # It has the usual complaint.

        def in_replica(gradients: list[Gradient]) -> Operation:
            # Under a strategy apply_gradients sums over the replicas, so each hands in its share.
            divisor = _replicas() if self._is_innermost else 1
            shares = [scaled(gradient, divisor) for gradient in gradients]
            with self._sync.entered():
                return apply(list(zip(shares, owners)), *args, **kwargs)

        def update(gradients: list[Gradient]) -> Operation:
            if not (tf.distribute.has_strategy() and tf.distribute.in_cross_replica_context()):
                return in_replica(gradients)
            strategy = tf.distribute.get_strategy()
            each = strategy.extended.call_for_each_replica(lambda: in_replica(gradients))
            return strategy.group(each)

        gradients = [_as_gradient(gradient, variable) for gradient, variable in pairs]
        step = args[0] if args else kwargs.get("global_step")
        return self._sync.apply(update, gradients, owners, reduced, step, self._is_innermost)

    # The optimizers around and inside this one.

    def _adopt_caller(self) -> None:
        """Has an optimizer that wraps this one apply its gradients as if it were the inner one.

        Its own state, such as a loss scale, then moves exactly when the variables do.
        """
        outer = wrapping.outermost_caller(self, DistributedOptimizer)
        if outer is None or tf.distribute.has_strategy():
            return
        for variable in filter(compat.is_graph_value, wrapping.own_variables(outer)):
            provenance.marks_of(variable.graph).same.add(variable.op)
        if not any(vars(outer) is state for state in self._adopted):
            self._adopted.append(vars(outer))
            outer.apply_gradients = functools.partial(self._apply, outer.apply_gradients)

    def _check_caller(self) -> None:
        outer = wrapping.outermost_caller(self, DistributedOptimizer)
        is_on_ps = any(map(variables.is_on_ps, wrapping.own_variables(outer)))
        if is_on_ps and self._sync.group.size() > 1:
            raise ValueError(
                f"{type(outer).__name__} keeps state on a ps, which every worker would update. Put "
                "DistributedOptimizer outside it, or get the gradients from its compute_gradients."
            )

    def _call_own(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the wrapped optimizer, which may do more than apply gradients."""
        version, passes = tf.get_default_graph().version, self._sync.options.accumulate
        calls = []

        def noted(through: Method, *given: Any, **named: Any) -> Any:
            calls.append(through)
            return through(*given, **named)

        routes = [functools.partial(noted, through) for through in (self._compute, self._apply)]
        built = getattr(wrapping.routed(self._wrapped, *routes), method)(*args, **kwargs)
        who = f"{type(self._wrapped).__name__}.{method}"
        if method == "minimize" and not calls and max(self._sync.group.size(), passes) > 1:
            raise TypeError(
                f"{who} calls neither compute_gradients nor apply_gradients, so its gradients "
                "cannot be reduced. Pass them through graphsync.reduce_gradients in there."
            )
        if calls and passes > 1 and not tf.executing_eagerly():
            ends = [end for end in tf.nest.flatten(built) if hasattr(end, "graph")]
            if updates.writes_at_every_pass(ends, version):
                raise TypeError(
                    f"{who} changes variables outside apply_gradients, and with accumulate= would "
                    "do so at every pass. Move that into its apply_gradients."
                )
        return built


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _as_gradient(gradient: Gradient, variable: Variable) -> Gradient:
    first = compat.components(gradient)[0]
    if first is not gradient or gradient is None or isinstance(gradient, IndexedSlices):
        return gradient
    return tf.convert_to_tensor(gradient, dtype_hint=variables.dtype_of(variable))
