"""Moments and batch normalization over the rows of all workers."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence

from graphsync.compat import Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.allreduce import allreduce
from graphsync.ops.lowering.gradient import weighted, with_gradient
from graphsync.runtime import api
from graphsync.runtime.group import Group

_LEAST_FUSED_EPSILON = 1.001e-5  # cuDNN's, which tf.layers applies on CPUs too.


def moments(
    x: Tensor, axes: int | Sequence[int], *, keepdims: bool = False, group: Group | None = None
) -> tuple[Tensor, Tensor]:
    """`tf.nn.moments` over the rows of all workers, however many each has. It is differentiable.

    Example:
        mean, variance = gs.moments(tf.fill([1 + gs.rank(), 2], 3.0), [0])
        with gs.Session() as sess:
            assert list(sess.run(mean)) == [3, 3] and list(sess.run(variance)) == [0, 0]
    """
    x = tf.convert_to_tensor(x)
    results = _moments(x, axes, api.group_of(group))[:2]
    results = [result if keepdims else tf.squeeze(result, _listed(axes)) for result in results]
    return tf.cast(results[0], x.dtype.base_dtype), tf.cast(results[1], x.dtype.base_dtype)


def _listed(axes: int | Sequence[int]) -> list[int]:
    return list(axes) if isinstance(axes, Iterable) else [int(axes)]


def _sum(values: Sequence[Tensor], group: Group, enabled: Tensor | None) -> list[Tensor]:
    """The sums over the workers; or unless that is `enabled`, this worker's own values.

    The gradient is attached outside the cond, where a `weight=` can reach it.
    """
    if enabled is None:
        return allreduce(values, "sum", group=group)
    own = list(map(tf.stop_gradient, values))
    totals = tf.cond(enabled, lambda: allreduce(own, "sum", group=group), lambda: own, strict=True)
    return with_gradient(values, totals, weighted(lambda _, given: _sum(given, group, enabled)))


def _moments(
    x: Tensor, axes: int | Sequence[int], group: Group, enabled: Tensor | None = None
) -> list[Tensor]:
    """The mean, the variance and the count.

    Two rounds, as a mean of squares loses a small variance to rounding.
    """
    if not x.dtype.is_floating:
        raise TypeError(f"moments need floats, not {x.dtype.name}")
    axes, x = _listed(axes), tf.cast(x, tf.float32) if x.dtype.size == 2 else x
    with tf.name_scope("moments"):
        count = tf.reduce_prod(
            tf.cast(tf.gather(tf.shape(x), axes % tf.rank(x)), x.dtype.base_dtype)
        )
        total, count = _sum([tf.reduce_sum(x, axes, keepdims=True), count], group, enabled)
        count = tf.stop_gradient(count)
        squares = tf.squared_difference(x, tf.stop_gradient(total / count))
        (spread,) = _sum([tf.reduce_sum(squares, axes, keepdims=True)], group, enabled)
        return [total / count, spread / count, count]


Initializer = Callable[..., Tensor]
OnWeight = Callable[[Tensor], Tensor]  # A regularizer or a constraint.


def batch_normalization(
    inputs: Tensor,
    axis: int | Sequence[int] = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    beta_initializer: Initializer | None = None,
    gamma_initializer: Initializer | None = None,
    moving_mean_initializer: Initializer | None = None,
    moving_variance_initializer: Initializer | None = None,
    beta_regularizer: OnWeight | None = None,
    gamma_regularizer: OnWeight | None = None,
    beta_constraint: OnWeight | None = None,
    gamma_constraint: OnWeight | None = None,
    training: bool | Tensor = False,
    trainable: bool = True,
    name: str | None = None,
    reuse: object = None,
    renorm: bool = False,
    renorm_clipping: object = None,
    renorm_momentum: float = 0.99,
    fused: bool | None = None,
    virtual_batch_size: int | None = None,
    adjustment: object = None,
    *,
    group: Group | None = None,
) -> Tensor:
    """`tf.layers.batch_normalization`, with the statistics of all workers' rows.

    It makes the same variables, and likewise puts their updates in `UPDATE_OPS`. It needs no Keras.
    `renorm`, `virtual_batch_size` and `adjustment` are refused.

    Example:
        outputs = gs.batch_normalization(tf.fill([2, 1], float(gs.rank())), training=True)
        with gs.Session() as sess:
            gs.initialize(sess)
            assert abs(gs.allreduce(sess.run(outputs).mean())) < 1e-5
    """
    unsupported = {
        "renorm": renorm,
        "virtual_batch_size": virtual_batch_size,
        "adjustment": adjustment,
    }
    for option, value in unsupported.items():
        if value:
            raise ValueError(f"batch_normalization has no {option}: use tf.layers for that layer")
    inputs, group = tf.convert_to_tensor(inputs), api.group_of(group)
    lengths = [] if inputs.shape.ndims is None else inputs.shape.as_list()
    kept = [each % len(lengths) for each in _listed(axis) if -len(lengths) <= each < len(lengths)]
    if len(set(kept)) != len(_listed(axis)) or any(lengths[each] is None for each in kept):
        raise ValueError(f"axis={axis} must name dimensions of known length in {inputs.shape}")
    spread_out = [length if each in kept else 1 for each, length in enumerate(lengths)]
    shape = [lengths[kept[0]]] if len(kept) == 1 else spread_out
    dtype = tf.float32 if inputs.dtype.size == 2 else inputs.dtype.base_dtype
    # For these tf.layers takes a fused op, whose moving variance has Bessel's correction.
    is_fused = fused is not False and len(lengths) == 4 and kept in ([1], [3])

    def variable(
        name: str,
        initializer: Initializer,
        is_trained: bool,
        regularizer: OnWeight | None = None,
        constraint: OnWeight | None = None,
    ) -> Variable:
        is_trainable = is_trained and trainable
        return tf.get_variable(
            name, shape, dtype, initializer, regularizer, is_trainable, constraint=constraint
        )

    default, zeros, ones = "batch_normalization", tf.zeros_initializer(), tf.ones_initializer()
    with tf.variable_scope(name or (default if reuse else None), default, reuse=reuse):
        gamma = beta = None
        if scale:
            gamma = variable(
                "gamma", gamma_initializer or ones, True, gamma_regularizer, gamma_constraint
            )
        if center:
            beta = variable(
                "beta", beta_initializer or zeros, True, beta_regularizer, beta_constraint
            )
        moving = [
            variable("moving_mean", moving_mean_initializer or zeros, False),
            variable("moving_variance", moving_variance_initializer or ones, False),
        ]

        def from_the_batch(enabled: Tensor | None = None) -> list[Tensor]:
            others = [each for each in range(len(lengths)) if each not in kept]
            mean, variance, count = _moments(inputs, others, group, enabled)
            unbiased = variance * count / tf.maximum(count - 1, 1) if is_fused else variance
            return [tf.reshape(value, shape) for value in (mean, variance, unbiased)]

        def from_the_past() -> list[Tensor]:
            return [tf.identity(each) for each in (*moving, moving[1])]

        is_training = tf.get_static_value(training) if tf.is_tensor(training) else bool(training)
        if is_training is None:
            enabled = tf.cast(training, tf.bool)
            current = from_the_batch(enabled)
            mean, variance, unbiased = tf.cond(enabled, lambda: current, from_the_past)
        else:
            mean, variance, unbiased = from_the_batch() if is_training else from_the_past()
        if trainable and (is_training is None or is_training):
            for average, value in zip(moving, (mean, unbiased)):
                if group.is_chief or not variables.is_on_ps(average):  # A ps's moves once a step.
                    value = tf.assign_sub(average, (average - value) * (1 - momentum))
                tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, value)
        given = [
            v if v is None else tf.reshape(v, spread_out) for v in (mean, variance, beta, gamma)
        ]
        epsilon = max(epsilon, _LEAST_FUSED_EPSILON) if is_fused else epsilon
        outputs = tf.nn.batch_normalization(tf.cast(inputs, dtype), *given, epsilon)
        return tf.cast(outputs, inputs.dtype.base_dtype)
