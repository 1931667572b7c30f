"""Running ops, and reading and writing variables, in whichever mode Keras is in."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Variable, tf
from graphsync.ops import variables


def initialize_later(var_list: Sequence[Variable]) -> None:
    """Keras's Session initialises only the variables that Keras has been told of."""
    for variable in filter(compat.is_graph_value, var_list):
        sys.modules[tf.keras.backend.get_session.__module__].track_variable(variable)


def evaluate(op: Any) -> Any:
    sess = compat.session_of_keras()
    return op if sess is None else sess.run(op)


def read(value: Any) -> float:
    value = compat.unwrapped(value)
    if compat.is_graph_value(value):
        return float(evaluate(value))
    return float(value.numpy() if tf.is_tensor(value) else value)


def write(variable: Any, number: float) -> None:
    variable = compat.unwrapped(variable)
    variables.write(
        compat.session_of_keras() if compat.is_graph_value(variable) else None,
        [variable],
        [np.asarray(number, variable.dtype.as_numpy_dtype)],
    )
