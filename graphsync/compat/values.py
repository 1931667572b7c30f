"""Variables, and the values of distribution strategies."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.distribute import values as distribute_values
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops, variables

from graphsync.compat.classes import Operation, Variable

EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.ResourceVariable


def is_variable(value: object) -> bool:
    """Whether it is a variable of either kind. The v1 `tf.Variable` is the base of only one."""
    return isinstance(value, variables.Variable)


def is_graph_value(value: Any) -> bool:
    """Whether `value` is a tensor or variable whose value is only known in a Session."""
    if isinstance(value, variables.Variable):
        return not isinstance(getattr(components(value)[0], "handle", None), EagerTensor)
    return tf.is_tensor(value) and not isinstance(value, EagerTensor)


def components(value: Any) -> Sequence[Any]:
    """The copies behind a strategy's per-replica or mirrored value; else just the value."""
    return value._values if isinstance(value, distribute_values.DistributedValues) else (value,)


def is_per_replica(value: object) -> bool:
    return isinstance(value, distribute_values.PerReplica)


def replica_number() -> int:
    context = tf.distribute.get_replica_context()
    return int(
        tf.get_static_value(getattr(context, "_replica_id", context.replica_id_in_sync_group))
    )


def loss_was_divided_by_replicas() -> bool:
    """Under an Estimator, `compute_gradients` already divides a mean loss by the replicas."""
    return bool(getattr(tf.get_default_graph(), "_is_loss_scaled_by_optimizer", False))


def set_initializer(variable: Variable, op: Operation) -> None:
    variable._initializer_op = op


def unwrapped(variable: Any) -> Variable:
    """TensorFlow's variable inside one of Keras 3. Any other is returned as it is."""
    inner = getattr(variable, "_value", None)
    return inner if isinstance(inner, Variable) else variable
