"""The values that collectives take, and giving results back in the same form."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Callable, Sequence

import numpy as np

from graphsync.ops.lowering import py_func
from graphsync.ops.lowering.graph_state import state_of
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Tensor, tf

_gradient_numbers = itertools.count()


def _is_tensor(value: Any) -> bool:
    # Some variables are no tensors, but convert to them.
    return tf.is_tensor(value) or hasattr(value, "assign")


class Operands:
    """One value or a list of them: all NumPy arrays, or else all tensors."""

    def __init__(self, value: Any, kind: str) -> None:
        self._many = isinstance(value, (list, tuple))
        self._given = list(value) if self._many else [value]
        for item in self._given:
            if item is None or isinstance(item, (dict, set, tf.IndexedSlices, tf.SparseTensor)):
                raise TypeError(
                    f"{kind} takes tensors, variables, arrays and numbers, not "
                    f"{type(item).__name__}. reduce_gradients takes None and IndexedSlices, and "
                    "broadcast_object and allgather_object take any Python object."
                )
        self.are_tensors = any(map(_is_tensor, self._given))
        if self.are_tensors:
            if tf.executing_eagerly() and any(map(tf_compat.is_graph_value, self._given)):
                graph = next(v.graph for v in self._given if tf_compat.is_graph_value(v))
                raise ValueError(f"call {kind} under `with graph.as_default():` for {graph}")
            self.values = [tf.convert_to_tensor(item) for item in self._given]
        else:
            self.values = [_native(py_func.as_array(item)) for item in self._given]

    def like_given(self, results: Sequence[Any]) -> Any:
        shaped = [_like(result, given) for result, given in zip(results, self._given)]
        return shaped if self._many else shaped[0]


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype.names:
        raise TypeError("a structured array is not a tensor: use the *_object collectives")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _like(result: Any, given: Any) -> Any:
    if not isinstance(result, np.ndarray) or result.ndim or isinstance(given, np.ndarray):
        return result
    return result.item() if type(given) in (bool, int, float, complex, str, bytes) else result[()]


def with_gradient(
    inputs: Sequence[Tensor],
    forward: Callable[[], Sequence[Tensor]],
    backward: Callable[[Sequence[int], Sequence[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """Runs `forward`, which has a result for each input, and makes the results differentiable.

    `backward` gets the positions of the floating-point inputs, and their results' gradients.
    """
    which = [
        i for i, value in enumerate(inputs) if value.dtype.is_floating or value.dtype.is_complex
    ]
    results = list(forward())
    if not which:
        return results
    outputs, sources = [results[i] for i in which], [inputs[i] for i in which]

    def gradient(*given: Any) -> list[Tensor]:
        dense = [
            tf.zeros_like(output) if value is None else tf.convert_to_tensor(value)
            for value, output in zip(given, outputs)
        ]
        return list(backward(which, dense))

    if tf.executing_eagerly():
        wrapped = tf.custom_gradient(lambda *_: (outputs, gradient))(*sources)
    else:
        # In a graph, tf.custom_gradient would search all of it for variables at every call.
        name = f"GraphsyncGradient{next(_gradient_numbers)}"
        tf.RegisterGradient(name)(_Gradient(gradient, len(which)))
        with tf.get_default_graph().gradient_override_map({"IdentityN": name}):
            wrapped = tf.identity_n([*outputs, *sources])
    for index, output in zip(which, wrapped):
        results[index] = output
    return results


class _Gradient:
    """TensorFlow never forgets a gradient function, so the graph must own the real one."""

    def __init__(self, gradient: Callable[..., list[Tensor]], count: int) -> None:
        self._gradient: Any = weakref.ref(gradient)
        self._count = count
        state_of().built[self] = gradient

    def __call__(self, op: Any, *given: Any) -> list[Tensor | None]:
        return [None] * self._count + self._gradient()(*given[: self._count])
