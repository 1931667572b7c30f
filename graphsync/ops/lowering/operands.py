"""The values that collectives take, and giving results back in the same form."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import IndexedSlices, tf


def as_array(value: object) -> np.ndarray:
    # NumPy's own type for bytes drops trailing zeros.
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def _is_tensor(value: object) -> bool:
    # Some variables are no tensors, but convert to them.
    return tf.is_tensor(value) or hasattr(value, "assign")


class Operands:
    """One value or a list of them: all NumPy arrays, or else all tensors."""

    def __init__(self, value: Any, kind: str) -> None:
        self._many = isinstance(value, (list, tuple))
        self._given = list(value) if self._many else [value]
        for item in self._given:
            if item is None or isinstance(item, (dict, set, IndexedSlices, tf.SparseTensor)):
                raise TypeError(
                    f"{kind} takes tensors, variables, arrays and numbers, not "
                    f"{type(item).__name__}. reduce_gradients takes None and IndexedSlices, and "
                    "broadcast_object and allgather_object take any Python object."
                )
        self.are_tensors = any(map(_is_tensor, self._given))
        if self.are_tensors:
            if tf.executing_eagerly() and any(map(compat.is_graph_value, self._given)):
                graph = next(v.graph for v in self._given if compat.is_graph_value(v))
                raise ValueError(f"call {kind} under `with graph.as_default():` for {graph}")
            self.values = [tf.convert_to_tensor(item) for item in self._given]
        else:
            self.values = [_native(as_array(item)) for item in self._given]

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
