"""What an op needs, and which variable it changes."""

from __future__ import annotations

import functools
import re
from typing import Iterable, Sequence, cast

from graphsync import compat
from graphsync.compat import Graph, Operation, Tensor, tf

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
CONTROL_FLOW = ("Enter", "Exit", "Merge", "Switch", "NextIteration", "If", "While", "Case")
_WRITE = re.compile(r"(Resource)?(Sparse)?(Apply|Scatter(?!Nd$))|Assign")
_ALIASES = ("Identity", "Switch", "RefSwitch", "Enter", "RefEnter", "ReadVariableOp")
_FUNCTIONAL = ("If", "While", "Case", "PartitionedCall")
_TAKES = ("IteratorGetNext", "QueueDequeue", "Unstage")


def is_write(op: Operation) -> bool:
    return is_write_type(op.type)


def is_write_type(op_type: str) -> bool:
    return bool(_WRITE.match(op_type))


@functools.lru_cache(maxsize=None)
def is_link(dtype: tf.DType) -> bool:
    """Whether a tensor of this dtype can stand for a variable or a container."""
    return dtype in (tf.resource, tf.variant) or dtype != dtype.base_dtype


def calls_functions(op_type: str) -> bool:
    """Whether ops of this type are v2 conds, v2 loops or calls."""
    return op_type.endswith(_FUNCTIONAL)


def batches_taken(ops: Iterable[Operation]) -> list[Tensor]:
    """What these ops take from iterators and queues, as far as it can be fetched."""
    takes = [op for op in ops if op.type.startswith(_TAKES) and not compat.is_in_control_flow(op)]
    tensors = [tensor for op in sorted(takes, key=compat.serial_number) for tensor in op.outputs]
    return [tensor for tensor in tensors if tensor.dtype not in (tf.variant, tf.resource)]


def op_of(end: Operation | Tensor) -> Operation:
    return cast(Operation, getattr(end, "op", end))


def sources_of(op: Operation) -> list[Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def ancestors(
    ends: Iterable[Operation | Tensor], seen: set[Operation] | None = None
) -> set[Operation]:
    """The ops of `ends`, which may be tensors too, and all the ops that they need.

    It skips `seen`, and extends it.
    """
    seen = set() if seen is None else seen
    found, stack = set(), list(map(op_of, ends))
    while stack:
        op = stack.pop()
        if op not in seen:
            seen.add(op)
            found.add(op)
            stack += sources_of(op)
    return found


def descendants(starts: Iterable[Operation], among: Iterable[Operation]) -> set[Operation]:
    """The `starts`, and the ops `among` that need one of them."""
    found = set(starts)
    users: dict[Operation, list[Operation]] = {}
    if found:
        for op in among:
            for source in sources_of(op):
                users.setdefault(source, []).append(op)
    stack = list(found)
    while stack:
        fresh = set(users.get(stack.pop(), ())) - found
        found |= fresh
        stack += fresh
    return found


def cut_by(fed: Iterable[Tensor]) -> set[Operation]:
    """The ops that do not run when these tensors are fed."""
    return {tensor.op for tensor in fed if len(tensor.op.outputs) == 1}


def origin(tensor: Tensor) -> Operation:
    """The op whose value the tensor merely passes on, such as a variable."""
    op = tensor.op
    while op.type in _ALIASES:
        op = op.inputs[0].op
    return op


def written_by(write: Operation) -> Operation:
    """The variable that a write changes."""
    op = origin(write.inputs[0])
    return written_by(op) if is_write(op) else op


def values_written(write: Operation) -> list[Tensor]:
    """The floats that a write takes, apart from its variable and an optimizer's slots."""
    given = list(write.inputs)[1:]
    is_slot = [t.op.type in VARIABLES or t.op.type.startswith("Ref") for t in given]
    return [t for t, slot in zip(given, is_slot) if t.dtype.is_floating and not slot]


def is_relative(write: Operation) -> bool:
    """Whether the new value depends on the old, as that of an initializer or a restore does not."""
    return write.type not in ("Assign", "AssignVariableOp") or reads_itself(write)


def reads_itself(write: Operation) -> bool:
    """Whether the value that is written is computed from the variable that it is written to."""
    variable, seen, stack = written_by(write), set(), [t.op for t in list(write.inputs)[1:]]
    while stack and variable not in seen:
        op = stack.pop()
        if op not in seen:
            seen.add(op)
            stack += [tensor.op for tensor in op.inputs]
    return variable in seen


def holders(graph: Graph, versions: Sequence[int]) -> list[Operation | None]:
    """The v2 cond, loop or call that was being built when the graph had each of these versions."""
    later = compat.ops_after(graph, min(versions)) if versions else []
    functional = [op for op in later if calls_functions(op.type)]
    return [next((op for op in functional if compat.serial_number(op) > v), None) for v in versions]
