"""Computes what is assigned to a variable, one run of rows at a time.

That works for what initializers, restores and assignments are made of: random numbers, constants,
feeds, checkpoints and other variables, joined by ops that treat each element by itself.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, op_types
from graphsync.auto import checkpoints, philox
from graphsync.auto.streams import Start
from graphsync.compat import Operation, Tensor, tf
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.sharding import ASK_IF_INITIALIZED

# For each draw, the op that takes the generator's state. A truncated normal draw sets aside as many
# counters for each group of four numbers as another does for 256 groups.
_DRAWS = {
    "RandomUniform": ("StatefulUniform", 1),
    "RandomStandardNormal": ("StatefulStandardNormalV2", 1),
    "TruncatedNormal": ("StatefulTruncatedNormal", 256),
}
_PHILOX = 1
Rows = Callable[[int, int], np.ndarray]  # From the first row and the end.


class NotByRows(Exception):
    """The value can only be computed whole."""


class Sources(NamedTuple):
    """What a value is computed from, besides constants and feeds."""

    variables: set[Operation]
    draws: set[Operation]
    restored: set[Tensor]


def sources_of(value: Tensor, shape: Sequence[int], feeds: Inputs) -> Sources:
    """What a value of that shape is computed from. It raises NotByRows if it needs to be whole."""
    found = Sources(set(), set(), set())
    stack, seen = [value], set()
    while stack:
        tensor = stack.pop()
        if tensor.name in seen:
            continue
        seen.add(tensor.name)
        op, variable = tensor.op, _variable_in(tensor)
        if _is_broadcast(tensor, shape, feeds):
            check_constant(tensor, feeds)
        elif tensor.name in feeds or op.type == "Const":
            continue
        elif variable is not None:
            found.variables.add(variable)
        elif op.control_inputs:
            raise NotByRows
        elif op.type == "RestoreV2":
            found.restored.add(tensor)
            for given in op.inputs:
                check_constant(given, feeds)
        elif op.type in _DRAWS and tensor.dtype == tf.float32 and tensor.shape.is_fully_defined():
            found.draws.add(op)
        else:
            stack += _elementwise_inputs(op)
    return found


def _elementwise_inputs(op: Operation) -> list[Tensor]:
    if op.type == "Fill":
        return [op.inputs[1]]
    if op.type in op_types.ELEMENTWISE:
        return list(op.inputs)
    raise NotByRows


def _is_broadcast(tensor: Tensor, shape: Sequence[int], feeds: Inputs) -> bool:
    """Whether the tensor is the same for all rows. If not, it has to have the variable's shape."""
    own = tf.TensorShape(feeds[tensor.name].shape) if tensor.name in feeds else tensor.shape
    if own.is_compatible_with(shape):
        return False
    if own.ndims < len(shape) or own.as_list()[0] == 1:
        return True
    raise NotByRows


def _variable_in(tensor: Tensor) -> Operation | None:
    """The variable whose value it is. `initialized_value` gives that, once it has been assigned."""
    op = tensor.op
    if op.type in ("Merge", "RefMerge") and len(op.inputs) == 2:
        variable, switch = ancestry.origin(op.inputs[1]), op.inputs[1].op
        while switch.inputs and not switch.type.endswith("Switch"):
            switch = switch.inputs[0].op
        asks = bool(switch.inputs) and ancestry.origin(switch.inputs[1]).type in ASK_IF_INITIALIZED
        # An initializer has a copy of the cond, which reads the variable through a second one.
        return _variable_in(variable.outputs[0]) if asks else None
    if op.type in ("If", "StatelessIf") and tensor.value_index == 0:
        question = ancestry.origin(op.inputs[0])
        branch = compat.function_graph(op.graph, op.get_attr("then_branch").name)
        only_reads = ancestry.origin(branch.outputs[0]).type == "Placeholder"
        is_guard = question.type in ASK_IF_INITIALIZED and only_reads
        return ancestry.origin(question.inputs[0]) if is_guard else None
    if op.type == "ReadVariableOp" and not op.control_inputs:
        op = op.inputs[0].op
    return op if op.type in ancestry.VARIABLES else None


def check_constant(tensor: Tensor, feeds: Inputs) -> None:
    fed = {tensor.graph.get_tensor_by_name(name).op for name in feeds}
    for op in ancestry.ancestors([tensor], fed):
        is_plain = op.type not in ancestry.CONTROL_FLOW and not ancestry.calls_functions(op.type)
        if op.op_def.is_stateful or op.type == "Placeholder" or not is_plain:
            raise NotByRows


def constants(tensors: Sequence[Tensor], feeds: Inputs) -> list[Any]:
    """The values of tensors that have passed `check_constant`."""
    with checkpoints.scratch_session() as sess:
        copies: dict[str, Tensor] = {}
        return sess.run([_copy_whole(tensor, feeds, copies) for tensor in tensors])


def _copy_whole(tensor: Tensor, feeds: Inputs, copies: dict[str, Tensor]) -> Tensor:
    if tensor.name in feeds:
        return tf.constant(feeds[tensor.name], tensor.dtype.base_dtype)
    if tensor.name not in copies:
        inputs = [_copy_whole(given, feeds, copies) for given in tensor.op.inputs]
        copies[tensor.name] = compat.copy_op(tensor.op, inputs).outputs[tensor.value_index]
    return copies[tensor.name]


class _Evaluator:
    def __init__(
        self,
        shape: Sequence[int],
        feeds: Inputs,
        starts: Mapping[str, Start],
        leaves: Mapping[str, Rows],
    ) -> None:
        self._shape, self._feeds, self._starts, self._leaves = shape, feeds, starts, leaves
        self._copies: dict[str, Tensor] = {}
        self._own_shape = tf.placeholder(tf.int32, [len(shape)])
        self.fed: dict[Tensor, Rows] = {
            self._own_shape: lambda first, end: np.array([end - first, *shape[1:]], np.int32)
        }

    def copy(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._copies:
            self._copies[tensor.name] = self._copy(tensor)
        return self._copies[tensor.name]

    def _copy(self, tensor: Tensor) -> Tensor:
        op, variable = tensor.op, _variable_in(tensor)
        if _is_broadcast(tensor, self._shape, self._feeds):
            return _copy_whole(tensor, self._feeds, {})
        if tensor.name in self._feeds or op.type == "Const":
            array = self._feeds.get(tensor.name)
            whole = tf.make_ndarray(op.get_attr("value")) if array is None else array
            return self._leaf(tensor.dtype, lambda first, end: whole[first:end])
        if variable is not None or op.type == "RestoreV2":
            return self._leaf(tensor.dtype, self._leaves[(variable or tensor).name])
        if op.type in _DRAWS:
            return self._draw(op)
        inputs = list(map(self.copy, _elementwise_inputs(op)))
        if op.type == "Fill":
            return tf.fill(self._own_shape, *inputs)
        return compat.copy_op(op, inputs).outputs[0]

    def _leaf(self, dtype: tf.DType, rows: Rows) -> Tensor:
        placeholder = tf.placeholder(dtype.base_dtype)
        self.fed[placeholder] = rows
        return placeholder

    def _draw(self, op: Operation) -> Tensor:
        (op_type, spacing), start = _DRAWS[op.type], self._starts[op.name]
        each = spacing * int(np.prod(self._shape[1:]))
        state = self._leaf(tf.int64, lambda first, _: philox.state(*start[:3], first * each))
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=state.op.name)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=state)]):
            algorithm = tf.constant(_PHILOX, tf.int64)
            return getattr(tf.raw_ops, op_type)(
                resource=handle, algorithm=algorithm, shape=self._own_shape
            )


@contextlib.contextmanager
def evaluating(
    value: Tensor,
    shape: Sequence[int],
    feeds: Inputs,
    starts: Mapping[str, Start],
    leaves: Mapping[str, Rows],
) -> Iterator[Rows]:
    """Gives a function that computes rows of the value.

    `starts` has its draws by name, and `leaves` its variables and its restored tensors.
    """
    with checkpoints.scratch_session() as sess:
        evaluator = _Evaluator(shape, feeds, starts, leaves)
        result = evaluator.copy(value)

        def rows(first: int, end: int) -> np.ndarray:
            return sess.run(result, {fed: own(first, end) for fed, own in evaluator.fed.items()})

        yield rows
