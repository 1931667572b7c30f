"""Horovod's DistributedOptimizer for Keras: the optimizer's own class, with a mix-in above it."""

from __future__ import annotations

import functools
import posixpath
from typing import Any, Callable, Iterable, Sequence

from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression
from graphsync.horovod.gradients import Reducer, weights_of
from graphsync.horovod.keras import backend
from graphsync.horovod.process_sets import global_process_set
from graphsync.ops import variables
from graphsync.util import frames, tf_compat
from graphsync.util.tf_compat import tf

Base: Any = object


class _State:
    """Kept in one plain object, as Keras would track and save each attribute."""

    def __init__(self, reducer: Reducer, name: str | None) -> None:
        self.reducer, self.name, self.has_reduced = reducer, name, False


class _CallableList(list):
    """Scripts for Horovod call `optimizer.variables`, which Keras has since made a property."""

    def __call__(self) -> _CallableList:
        return self


class _Distributed(Base):
    _graphsync: _State
    _graphsync_start: Callable[[], _State]
    _HAS_AGGREGATE_GRAD = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "_graphsync", type(self)._graphsync_start())

    def register_local_var(self, var: Any) -> None:
        """Its gradient is not reduced."""
        self._graphsync.reducer.register_local(var)

    @property
    def process_set(self) -> Any:
        return self._graphsync.reducer.process_set

    def _allreduce(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        state, self._graphsync.has_reduced = self._graphsync, True
        # A worker that has loaded the model builds the step twice, and so under "training_2".
        scope = variables.without_counters(tf.get_default_graph().get_name_scope() or "")
        name = names.op_name("DistributedOptimizer", state.name, ignore_scope=True)
        reduced = state.reducer(grads, vars, posixpath.join(scope, name))
        backend.initialize_later(state.reducer.accumulator.variables())
        return reduced

    def _reduce_pairs(self, pairs: Iterable[Any]) -> list[Any]:
        gradients, owners = zip(*pairs)
        return list(zip(self._allreduce(gradients, owners), owners))

    def _on_the_last_pass(self, apply: Callable[[], Any], build: Callable[[], Any]) -> Any:
        is_due, self._graphsync.has_reduced = self._graphsync.reducer.is_due, False
        if is_due is None:
            return apply()
        with tf.init_scope():
            build()

        def then(function: Callable[[], Any]) -> Any:
            done = function()
            with tf.control_dependencies(None if tf_compat.is_eager_outside() else [done]):
                return tf.constant(True)

        # Horovod counts every backward pass.
        count: Any = (
            getattr(self, "_iterations", None) if hasattr(self, "apply") else self.iterations
        )
        return tf.cond(is_due, lambda: then(apply), lambda: then(lambda: count.assign_add(1)))


class _Keras2(_Distributed):
    """It reduces what it computes; and else what it is given, if that cannot count twice."""

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        return self._allreduce(super().get_gradients(loss, params), params)

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> list[Any]:
        return self._compute_gradients(loss, var_list, tape=tape)

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> list[Any]:
        given = {"grad_loss": grad_loss, "tape": tape}
        compute = getattr(super(), "_compute_gradients", None) or super().compute_gradients
        options = {name: value for name, value in given.items() if value is not None}
        return self._reduce_pairs(compute(loss, var_list, **options))

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs, state = list(grads_and_vars), self._graphsync
        is_safe = state.reducer.op == mpi_ops.Average or not tf.executing_eagerly()
        if is_safe and not state.has_reduced:
            _refuse_a_loss_scale_outside()
            pairs = self._reduce_pairs(pairs)
        owners = [owner for gradient, owner in pairs if gradient is not None]
        build = (
            getattr(self, "_create_all_weights", None)
            or getattr(self, "build", None)
            or self._create_slots
        )
        apply = functools.partial(super().apply_gradients, pairs, *args, **kwargs)
        return self._on_the_last_pass(apply, lambda: build(owners))


class _Keras3(_Distributed):
    """It computes no gradients, so it reduces those that it is given, unless a tape of ours has."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        _refuse_a_loss_scale_outside()
        owners = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        apply = functools.partial(
            super().apply, self._allreduce(list(grads), owners), trainable_variables
        )
        return self._on_the_last_pass(apply, lambda: self.built or self.build(owners))


def _refuse_a_loss_scale_outside() -> None:
    """It calls this optimizer only if this worker's own gradients are finite."""
    for local in frames.callers(["apply", "apply_gradients"]):
        outer = local.get("self")
        if "LossScale" in type(outer).__name__ and not isinstance(outer, _Distributed):
            raise ValueError(
                "a LossScaleOptimizer round the DistributedOptimizer would skip a step on one "
                "worker alone. Put it inside: "
                "hvd.DistributedOptimizer(LossScaleOptimizer(optimizer))."
            )


def _distributed(cls: Any, start: Callable[[], _State]) -> Any:
    """The class holds the settings, so that a copy by `from_config` has them too.

    It has the name and module of `cls`, so that a saved model opens without graphsync.
    """
    if issubclass(cls, _Distributed):
        cls = cls.__bases__[-1]
    members: dict[str, Any] = {"__module__": cls.__module__, "_graphsync_start": start}
    if isinstance(getattr(cls, "variables", None), property):
        members["variables"] = property(lambda self: _CallableList(cls.variables.fget(self)))
    mix_in = _Keras3 if hasattr(cls, "stateless_apply") else _Keras2
    return type(cls)(cls.__name__, (mix_in, cls), members)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = mpi_ops.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A new optimizer with the same settings, which trains on the gradients of all workers."""
    if op not in (mpi_ops.Average, mpi_ops.Sum):
        raise ValueError("with Keras, op must be hvd.Average or hvd.Sum")
    if not hasattr(optimizer, "get_config"):
        raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}")
    if backward_passes_per_step != 1 and not hasattr(optimizer, "apply_gradients"):
        raise ValueError(
            "backward_passes_per_step needs an optimizer with apply_gradients, such as those of "
            "tf.keras: this one would update the weights on every pass"
        )

    def start() -> _State:
        reducer = Reducer(
            *(compression, sparse_as_dense, op, gradient_predivide_factor, groups, process_set),
            *(scale_local_gradients, backward_passes_per_step, average_aggregated_gradients),
        )
        return _State(reducer, name)

    return _distributed(optimizer.__class__, start).from_config(optimizer.get_config())


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = mpi_ops.Average,
    groups: Any = None,
    process_set: Any = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Likewise, except for the weights of the `local_layers`."""
    result = DistributedOptimizer(
        *(optimizer, name, device_dense, device_sparse, compression, sparse_as_dense),
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for weight in weights_of(local_layers):
        result.register_local_var(weight)
    return result


def load(keras: Any, path: Any, optimizers: Any, objects: Any, compression: Any) -> Any:
    known = {**{cls.__name__: cls for cls in optimizers or ()}, **(objects or {})}
    model = keras.models.load_model(path, custom_objects=known)
    optimizer = getattr(model, "optimizer", None)

    def start() -> _State:
        reducer = Reducer(compression, False, mpi_ops.Average, 1, None, global_process_set, True)
        return _State(reducer, None)

    if optimizer is not None and not isinstance(optimizer, _Distributed):  # `objects` may wrap it.
        object.__setattr__(optimizer, "_graphsync", start())
        object.__setattr__(optimizer, "__class__", _distributed(optimizer.__class__, start))
        for compiled in ("train_function", "_train_function"):  # Loading may have built it already.
            if getattr(model, compiled, None) is not None:
                setattr(model, compiled, None)
    return model
