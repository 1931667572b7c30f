"""Parts the few ops that a script builds anew for each run, as in `loss * 1`, from its step.

Each such run would otherwise be a new kind of step, to be timed and planned afresh.
"""

from __future__ import annotations

from typing import Container, NamedTuple, Sequence

from graphsync import compat
from graphsync.compat import Operation, Tensor
from graphsync.partition.definitions import is_fetchable, is_ref
from graphsync.partition.step.nodes import FLOW

_MOST_OPS = 200


class Older(NamedTuple):
    """What the new ops need of the others, and what is asked of those directly."""

    fetches: Sequence[Tensor]
    targets: Sequence[Operation]


def older_ends(
    fetches: Sequence[Tensor], targets: Sequence[Operation], fed: Container[str], version: int
) -> Older | None:
    """What to run in place of the ops after that `version`, if they are few and have no state."""
    tensors: dict[str, Tensor] = {}
    ops: dict[Operation, None] = {}
    new: set[Operation] = set()
    stack = list(fetches)
    waiting = list(targets)
    while waiting:
        op = waiting.pop()
        if compat.serial_number(op) <= version:
            ops[op] = None
        elif op.type == "NoOp" and len(new) < _MOST_OPS:
            new.add(op)
            waiting += op.control_inputs
        else:
            return None
    while stack:
        tensor = stack.pop()
        op = tensor.op
        if tensor.name in fed or op in new:
            continue
        if compat.serial_number(op) <= version:
            has_value = is_fetchable(tensor.dtype) and not is_ref(tensor.dtype)
            if not (has_value and op.graph.is_fetchable(op)):
                return None
            tensors[tensor.name] = tensor
        elif op.op_def.is_stateful or op.control_inputs or op.type in FLOW or len(new) >= _MOST_OPS:
            return None
        else:
            new.add(op)
            stack += op.inputs
    if not new or not (tensors or ops):
        return None
    return Older([tensors[name] for name in sorted(tensors)], sorted(ops, key=compat.serial_number))
