"""The differences between Keras 2 and Keras 3. This module imports neither."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any, Sequence, cast

import tensorflow.compat.v1 as tf

from graphsync.compat.classes import BaseSession, Variable
from graphsync.compat.control_flow import is_exporting
from graphsync.compat.values import is_variable


def keras_session(variable: Variable) -> BaseSession | None:
    """The Session that graph-mode Keras keeps `variable` in, if it is one of Keras's."""
    try:
        session = tf.keras.backend.get_session()
    except (AttributeError, ImportError):  # Keras 3 has no graph mode.
        return None
    return session if getattr(variable, "_keras_initialized", False) else None


def is_keras_3(cls: type) -> bool:
    """Whether an optimizer's class is one of Keras 3."""
    return hasattr(cls, "stateless_apply")


def packages_that_convert(cls: type) -> list[types.ModuleType]:
    """The packages that can make a legacy optimizer of this class, as from Keras 2.11 on."""
    names = {base.__module__.partition(".optimizers.")[0] + ".optimizers" for base in cls.__mro__}
    found = [sys.modules[name] for name in names if name in sys.modules]
    return [package for package in found if hasattr(package, "convert_to_legacy_optimizer")]


def has_state(optimizer: Any) -> bool:
    return bool(
        getattr(optimizer, "built", None)
        or getattr(optimizer, "_built", None)
        or getattr(optimizer, "weights", None)
    )


def state_of_optimizer(optimizer: Any) -> list[Variable]:
    """An optimizer's variables, with the rates that Keras 2 keeps apart."""
    if isinstance(getattr(optimizer, "optimizer", None), tf.train.Optimizer):  # `compile` wraps it.
        return [*optimizer.optimizer.variables(), *filter(is_variable, [optimizer.iterations])]
    state = getattr(optimizer, "variables", None) or optimizer.weights
    rates = [rate for _, rate in sorted(getattr(optimizer, "_hyper", {}).items())]
    return [*(state() if callable(state) else state), *filter(is_variable, rates)]


def velocities_of(optimizer: Any) -> list[Variable]:
    """What the momentum of a newer SGD or RMSprop multiplies, once it has been built."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    found = getattr(inner, "momentums", None) or getattr(inner, "_momentums", [])
    return [velocity for velocity in found if velocity is not None]


def build_slots(optimizer: Any, var_list: Sequence[Variable]) -> None:
    """Makes an optimizer's slots now, as no variable can be made in a cond."""
    if not (is_keras_3(type(optimizer)) and optimizer.built):
        names = ("_create_all_weights", "build", "_create_slots")
        next(getattr(optimizer, name) for name in names if hasattr(optimizer, name))(var_list)


def build_model_slots(model: Any, optimizer: Any) -> None:
    """Makes the slots for a model's weights before its first step would."""
    if hasattr(optimizer, "_create_hypers"):  # In the order of its own first step.
        with tf.init_scope():
            _ = optimizer.iterations
            optimizer._create_hypers()
            optimizer._create_slots(model.trainable_weights)
    elif hasattr(optimizer, "build"):
        build_slots(optimizer, model.trainable_weights)
    else:
        model._make_train_function()


def session_of_keras() -> BaseSession | None:
    """The Session of Keras, or None in eager mode. Before 2.3, `keras` had one of its own."""
    if tf.executing_eagerly():
        return None
    return (sys.modules.get("keras.backend.tensorflow_backend") or tf.keras.backend).get_session()


def pass_counter(optimizer: Any) -> Variable:
    """The variable behind `iterations`, which Keras 3 divides by its own accumulation."""
    return optimizer._iterations if is_keras_3(type(optimizer)) else optimizer.iterations


def variables_of(optimizer: Any) -> list[Variable]:
    """The variables that a built optimizer of Keras 3 trains."""
    return optimizer._trainable_variables


def forget_train_function(model: Any) -> None:
    for name in ("train_function", "_train_function"):
        if getattr(model, name, None) is not None:
            setattr(model, name, None)


def inner_optimizer(loss_scale_optimizer: Any) -> Any:
    return getattr(loss_scale_optimizer, "inner_optimizer", None) or loss_scale_optimizer._optimizer


class Keras2Gradients:
    """Hands whatever an optimizer of Keras 2 computes to `through_sync(compute, *args)`."""

    _HAS_AGGREGATE_GRAD = True
    through_sync: Any

    def compute_gradients(
        self, loss: Any, var_list: Any, tape: tf.GradientTape | None = None
    ) -> list[Any]:
        return self._compute_gradients(loss, var_list, tape=tape)

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: tf.GradientTape | None = None
    ) -> list[Any]:
        given, parent = {"grad_loss": grad_loss, "tape": tape}, cast(Any, super())
        compute = getattr(parent, "_compute_gradients", None) or parent.compute_gradients
        options = {name: value for name, value in given.items() if value is not None}
        return self.through_sync(functools.partial(compute, loss, var_list, **options))


class BatchMoments:
    """Has a BatchNormalization layer ask `batch_moments(inputs, axes, keepdims, mask)`."""

    batch_moments: Any

    def _moments(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        plain = cast(Any, super())._moments
        if is_exporting():  # What is exported runs in one process.
            return plain(inputs, *args, **kwargs)
        given = inspect.signature(plain).bind(inputs, *args, **kwargs).arguments
        axes = given["reduction_axes"] if "reduction_axes" in given else self._reduction_axes
        return self.batch_moments(inputs, axes, given.get("keep_dims", False), given.get("mask"))
