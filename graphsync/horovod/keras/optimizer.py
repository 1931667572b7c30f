"""Horovod's DistributedOptimizer for Keras: the optimizer's own class, with a mix-in above it."""

from __future__ import annotations

import functools
import posixpath
import types
from typing import Any, Callable, Iterable, Sequence

from graphsync import compat
from graphsync.compat import Method, Tensor, Variable, tf
from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.gradients import Groups, HorovodSync
from graphsync.horovod.keras import backend, copying
from graphsync.horovod.process_sets import ProcessSet, global_process_set
from graphsync.ops import variables
from graphsync.training.gradients import Gradient

Base: Any = object


class _CallableList(list):
    """Scripts for Horovod call `optimizer.variables`, which Keras has since made a property."""

    def __call__(self) -> _CallableList:
        return self


class _Distributed(Base):
    _graphsync: HorovodSync
    _graphsync_options: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Keras would track and save an attribute that is set in the usual way.
        object.__setattr__(self, "_graphsync", HorovodSync(**type(self)._graphsync_options))

    def register_local_var(self, var: Any) -> None:
        """Keeps this variable's gradient from being reduced."""
        self._graphsync.register_local(var)

    @property
    def process_set(self) -> ProcessSet:
        return self._graphsync.process_set

    def _apply_through_sync(
        self, apply: Method, gradients: Sequence[Gradient], given: Sequence[Any]
    ) -> Any:
        sync, owners = self._graphsync, list(map(compat.unwrapped, given))
        trained = [variable for gradient, variable in zip(gradients, given) if gradient is not None]
        if sync.is_entered or not trained:
            return apply(gradients)

        def update(reduced: list[Any]) -> Any:
            with sync.entered():
                return apply(reduced)

        step = None
        if sync.options.accumulate > 1:
            with tf.init_scope():
                compat.build_slots(self, trained)
                step = compat.pass_counter(self)
        built = sync.apply(update, gradients, owners, step=step)
        backend.initialize_later(sync.accumulator.variables())
        return built


class _Keras2(compat.Keras2Gradients, _Distributed):
    def through_sync(self, compute: Callable[[], Any]) -> list[tuple[Gradient, Variable]]:
        sync = self._graphsync
        if sync.is_entered:
            return compute()
        with sync.entered():
            gradients, owners = zip(*compute())
        return list(zip(sync.reduce(gradients, owners), owners))

    def get_gradients(self, loss: Tensor, params: Sequence[Variable]) -> list[Gradient]:
        compute = super().get_gradients
        pairs = self.through_sync(lambda: list(zip(compute(loss, params), params)))
        return [gradient for gradient, _ in pairs]

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Gradient, Variable]], *args: Any, **kwargs: Any
    ) -> Any:
        pairs, apply = list(grads_and_vars), super().apply_gradients
        gradients, owners = [gradient for gradient, _ in pairs], [owner for _, owner in pairs]
        return self._apply_through_sync(
            lambda reduced: apply(list(zip(reduced, owners)), *args, **kwargs), gradients, owners
        )


class _Keras3(_Distributed):
    def apply(self, grads: Iterable[Gradient], trainable_variables: Any = None) -> Any:
        owners = compat.variables_of(self) if trainable_variables is None else trainable_variables
        apply = super().apply
        return self._apply_through_sync(
            lambda reduced: apply(reduced, trainable_variables), list(grads), list(owners)
        )


def _distributed(cls: Any, options: dict[str, Any]) -> Any:
    """The subclass of `cls` that reduces its gradients.

    It holds the settings, so that a copy by `from_config` has them too. It has the name and
    module of `cls`, so that a saved model opens without graphsync.
    """
    if issubclass(cls, _Distributed):
        cls = cls.__bases__[-1]
    siblings: list[Any] = [each for base in cls.__mro__[1:-1] for each in type.__subclasses__(base)]
    for sibling in siblings:
        if (
            sibling.__name__.startswith("LossScaleOptimizer")
            and _Distributed not in sibling.__mro__
        ):
            _adopt_loss_scalers(sibling)
    for package in compat.packages_that_convert(cls):
        _adopt_conversions(package)
    members: dict[str, Any] = {"__module__": cls.__module__, "_graphsync_options": options}
    if isinstance(getattr(cls, "variables", None), property):
        members["variables"] = property(lambda self: _CallableList(cls.variables.fget(self)))
    return type(cls)(cls.__name__, (_Keras3 if compat.is_keras_3(cls) else _Keras2, cls), members)


def _distribute_in_place(optimizer: Any, options: dict[str, Any], sync: HorovodSync) -> Any:
    object.__setattr__(optimizer, "_graphsync", sync)
    object.__setattr__(optimizer, "__class__", _distributed(type(optimizer), options))
    return optimizer


@functools.lru_cache(maxsize=None)
def _adopt_loss_scalers(cls: type) -> None:
    """Distributes each LossScaleOptimizer of this class that `compile` puts round one of ours.

    It has to see reduced gradients, to skip a step on all workers or on none.
    """

    def initialize(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        inner = compat.inner_optimizer(self)
        if isinstance(inner, _Distributed) and not isinstance(self, _Distributed):
            _distribute_in_place(self, type(inner)._graphsync_options, inner._graphsync)

    compat.patch(cls, "__init__", initialize)


@functools.lru_cache(maxsize=None)
def _adopt_conversions(package: types.ModuleType) -> None:
    """Distributes the legacy optimizer that `compile` makes from ours, without v2 behaviour."""

    def convert(original: Method, optimizer: Any) -> Any:
        legacy = original(optimizer)
        if isinstance(optimizer, _Distributed) and not isinstance(legacy, _Distributed):
            _distribute_in_place(legacy, type(optimizer)._graphsync_options, optimizer._graphsync)
        return legacy

    compat.patch(package, "convert_to_legacy_optimizer", convert)


def _op_name(name: str | None) -> str:
    # A worker that has loaded the model builds the step twice, and so under "training_2".
    scope = variables.without_counters(tf.get_default_graph().get_name_scope() or "")
    return posixpath.join(scope, names.op_name("DistributedOptimizer", name, ignore_scope=True))


def distribute(optimizer: Any, name: str | None, **given: Any) -> Any:
    if given["op"] not in (mpi_ops.Average, mpi_ops.Sum):
        raise ValueError("with Keras, op must be hvd.Average or hvd.Sum")
    if not hasattr(optimizer, "get_config"):
        raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}")
    if given.get("backward_passes_per_step", 1) != 1 and not hasattr(optimizer, "apply_gradients"):
        raise ValueError(
            "backward_passes_per_step needs an optimizer with apply_gradients, such as those of "
            "tf.keras: this one would update the weights on every pass"
        )
    options: Any = dict(given, op_name=functools.partial(_op_name, name))
    if not compat.has_state(optimizer):
        return copying.copy_as(_distributed(optimizer.__class__, options), optimizer)
    twin = object.__new__(type(optimizer))  # It shares the step count and the slots.
    vars(twin).update(vars(optimizer))
    return _distribute_in_place(twin, options, HorovodSync(**options))


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = mpi_ops.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A new optimizer with the same settings and state, which trains on all workers' gradients."""
    return distribute(**locals())


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = mpi_ops.Average,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A DistributedOptimizer that does not reduce the gradients of the `local_layers`."""
    return distribute(**locals())


def load(
    keras: Any, path: Any, optimizers: Any, objects: Any, compression: type[Compressor]
) -> Any:
    known = {**{cls.__name__: cls for cls in optimizers or ()}, **(objects or {})}
    model = keras.models.load_model(path, custom_objects=known)
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not isinstance(optimizer, _Distributed):  # `objects` may wrap it.
        options: Any = {"op_name": functools.partial(_op_name, None), "compression": compression}
        _distribute_in_place(optimizer, options, HorovodSync(**options))
        compat.forget_train_function(model)  # Loading may have built it already.
    return model
