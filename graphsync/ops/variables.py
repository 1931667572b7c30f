"""Naming, reading and writing variables, of whatever kind."""

from __future__ import annotations

import collections
import hashlib
import re
from typing import Any, Callable, Iterable, Sequence, TypeVar

import numpy as np

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.compat import BaseSession, Operation, Tensor, Variable, tf
from graphsync.engine import reports
from graphsync.engine.request import Context, digest
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.operands import as_array
from graphsync.util import arrays

_BATCH_BYTES, _PIECE_LENGTH = 16 << 20, 1 << 16
_COUNTER = re.compile(r"_(\d+)(?=/|$)")


Item = TypeVar("Item")


def listed(var_list: Iterable[Any]) -> list[Variable]:
    """The variables in `var_list`, with partitioned ones taken apart."""
    if hasattr(var_list, "assign") and type(var_list).__name__ != "PartitionedVariable":
        raise TypeError("expected a list of variables, but got one variable: put it in a list")
    result = []
    for item in var_list:
        if not hasattr(item, "assign"):
            raise TypeError(f"expected a variable, but got {item!r}")
        result += (
            list(item) if type(item).__name__ == "PartitionedVariable" else [compat.unwrapped(item)]
        )
    return result


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name).rsplit(":", 1)[0]


def dtype_of(variable: Variable | Tensor) -> tf.DType:
    return tf.as_dtype(variable.dtype).base_dtype


def shape_of(value: Variable | Tensor) -> tuple[int | None, ...] | None:
    shape = tf.TensorShape(value.shape)
    return None if shape.ndims is None else tuple(shape.as_list())


def describe(value: Variable | Tensor) -> str:
    shape = tf.TensorShape(value.shape)
    return reports.describe(
        dtype_of(value).name, ["..."] if shape.ndims is None else shape.as_list()
    )


def bytes_of(dtype: tf.DType, shape: tf.TensorShape) -> int:
    """The size of a tensor. It is a guess for strings, and 0 for an unknown shape."""
    return (8 if dtype == tf.string else dtype.size) * (tf.TensorShape(shape).num_elements() or 0)


def bytes_held_by(op: Operation) -> int:
    """The size of the variable that the op stands for, or 0 if it is no variable."""
    return bytes_of(op.get_attr("dtype"), op.get_attr("shape")) if op.type in VARIABLES else 0


def static_shape(op: Operation) -> tuple[int, ...]:
    """The shape of a variable's op, whose `bytes_held_by` must not be 0."""
    return tuple(tf.TensorShape(op.get_attr("shape")).as_list())


def is_on_ps(variable: Variable) -> bool:
    device = getattr(compat.components(variable)[0], "device", "")
    return tf.DeviceSpec.from_string(device or "").job == "ps"


def without_counters(name: str) -> str:
    return _COUNTER.sub("", name)


def steady_names(names: Sequence[str]) -> list[tuple[str, int]]:
    """Names without the counters that TensorFlow appends, which spare ops on one worker shift.

    The counters' order is kept, so that `dense` and `dense_1` can still be told apart.
    """
    families = collections.defaultdict(list)
    for position, name in enumerate(names):
        parts = [_COUNTER.search(part) for part in name.split("/")]
        counters = [int(match.group(1)) if match else -1 for match in parts]
        families[without_counters(name)].append((counters, position))
    result = [("", 0)] * len(names)
    for stem, members in families.items():
        for place, (_, position) in enumerate(sorted(members)):
            result[position] = (stem, place)
    return result


def manifest(owners: Sequence[Variable | None], details: Sequence[str]) -> Context:
    """Lets the workers check that they all mean the same list of variables."""
    names = ["" if owner is None else name_of(owner) for owner in owners]
    terms = [
        (f"{'variable' if name else 'gradient'} {index}", f"{name} {detail}".strip())
        for index, (name, detail) in enumerate(zip(names, details))
    ]
    return Context(digest((steady_names(names), list(details))), terms)


def size_of(value: Variable | Tensor) -> int:
    return bytes_of(dtype_of(value), value.shape)


def batches(
    items: Sequence[Item], size: Callable[[Any], int] = size_of, limit: int = _BATCH_BYTES
) -> list[list[Item]]:
    """Cuts a list into runs of about `limit` bytes, so that no copy of the whole is ever made."""
    result: list[list[Item]] = []
    filled = limit
    for item in items:
        if filled >= limit:
            result.append([])
            filled = 0
        result[-1].append(item)
        filled += size(item)
    return result


def assign(variable: Variable, value: Tensor) -> list[Operation | Tensor]:
    copies = compat.components(variable)
    if tf.executing_eagerly():
        return [copy.assign(value) for copy in copies]
    updates = []
    for copy in copies:
        with compat.placed_on(copy.device):
            if copy.dtype == dtype_of(copy):
                updates.append(copy.assign(value, read_value=False))
            else:  # A ref variable, whose shape may be open.
                updates.append(tf.assign(copy, value, copy.shape.is_fully_defined()).op)
    return updates


class _AccessOps:
    """The ops that have been added to a graph for its variables, by their names."""

    def __init__(self) -> None:
        self.writers: dict[str, tuple[Tensor, list[Operation | Tensor]]] = {}
        self.readiness: dict[str, list[Tensor]] = {}


def read(sess: BaseSession | None, var_list: Sequence[Variable]) -> list[np.ndarray]:
    """The variables' values. Eager variables need no `sess`."""
    firsts = [compat.components(variable)[0] for variable in var_list]
    if firsts and compat.is_graph_value(firsts[0]):
        return [as_array(value) for value in _session_for(sess, firsts[0]).run(firsts)]
    return [as_array(variable.numpy()) for variable in firsts]


def write(
    sess: BaseSession | None, var_list: Sequence[Variable], values: Sequence[np.ndarray]
) -> None:
    """Assigns the values. The ops for that are built once, even in a finalized graph."""
    if not var_list or not compat.is_graph_value(compat.components(var_list[0])[0]):
        for variable, value in zip(var_list, values):
            variable.assign(value)
        return
    sess = _session_for(sess, var_list[0])
    built = state_of(sess.graph).extra(_AccessOps).writers
    for variable in var_list:
        if variable.name not in built:
            with compat.unfinalized(sess.graph), tf.name_scope("graphsync_write/"):
                with compat.placed_on("" if is_on_ps(variable) else variable.device):
                    fed = tf.placeholder(dtype_of(variable), variable.shape)
                built[variable.name] = fed, assign(variable, fed)
    feeds, updates = zip(*(built[variable.name] for variable in var_list))
    sess.run(updates, {fed.name: value for fed, value in zip(feeds, values)})


def uninitialized(sess: BaseSession, var_list: Sequence[Variable]) -> list[Variable]:
    built = state_of(sess.graph).extra(_AccessOps).readiness
    for variable in var_list:
        if variable.name not in built:
            with compat.unfinalized(sess.graph), tf.name_scope("graphsync_ready/"):
                built[variable.name] = []
                for copy in compat.components(variable):
                    with compat.placed_on(copy.device):
                        built[variable.name].append(tf.is_variable_initialized(copy))
    answers = sess.run([built[variable.name] for variable in var_list])
    return [variable for variable, answer in zip(var_list, answers) if not all(answer)]


def _session_for(sess: BaseSession | None, variable: Variable) -> BaseSession:
    sess = sess or tf.get_default_session() or compat.keras_session(variable)
    if sess is None:
        raise ValueError(f"{name_of(variable)} is a graph variable: pass the Session that holds it")
    return compat.raw_session(sess)


def checksums(sess: BaseSession | None, var_list: Sequence[Variable]) -> list[str]:
    return [each for batch in batches(var_list) for each in map(checksum, read(sess, batch))]


def checksum(value: np.ndarray) -> str:
    """The value's dtype, shape and hash. It goes piece by piece, to make no copy of a large one."""
    total, flat = hashlib.sha1(), value.reshape(-1)
    for start in range(0, flat.size, _PIECE_LENGTH):
        total.update(_plain_bytes(flat[start : start + _PIECE_LENGTH]))
    return f"{reports.describe(value.dtype.name, value.shape)}, checksum {total.hexdigest()[:16]}"


def _plain_bytes(value: np.ndarray) -> bytes | memoryview:
    if value.dtype.kind == "O":
        return repr(value.tolist()).encode()
    if arrays.is_half(value.dtype):
        value = value.astype(np.float32)
    if value.dtype.kind in "fc":  # NaN has many spellings, and zero has two.
        value = np.where(np.isnan(value), np.nan, value + 0.0)
    return arrays.as_bytes(value).data
