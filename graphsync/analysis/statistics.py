"""Recognizes the moving statistics of batch norm, whichever library has built them."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import Operation, Tensor, Variable, tf


def find(ops: Iterable[Operation], among: Iterable[Variable]) -> dict[Operation, set[Operation]]:
    """The variables that these ops move by one worker's rows, each with its batch statistics."""
    untrained = {variable.op for variable in among if _may_hold_statistics(variable)}
    writes = [op for op in ops if op.type.startswith("Assign")]
    writes = [op for op in writes if ancestry.written_by(op) in untrained]
    sources = {op: _statistics_in(op, ancestry.written_by(op)) for op in writes}
    moves = [op for op in writes if sources[op]]
    found: dict[Operation, set[Operation]] = {}
    for op, origin in zip(moves, provenance.of([op.inputs[1] for op in moves])):
        # After a reduction they are those of all workers already.
        if not (origin.reductions or _chooses_among_reduced(sources[op])):
            found.setdefault(ancestry.written_by(op), set()).update(sources[op])
    return found


def _chooses_among_reduced(sources: set[Operation]) -> bool:
    """Whether one of them is a v2 cond that has, or is given, the result of a collective."""
    conds = [op for op in sources if op.type.endswith("If")]
    if not conds:
        return False
    marked = provenance.reductions_by_op(conds[0].graph)
    return any(op in marked and marked[op].by_hand for op in ancestry.ancestors(conds))


def _may_hold_statistics(variable: Variable) -> bool:
    if not compat.is_variable(variable) or len(compat.components(variable)) != 1:
        return False
    if variable.trainable or provenance.may_drift(variable):
        return False
    return bool(variable.shape.ndims) and variable.shape.is_fully_defined()


def _statistics_in(write: Operation, variable: Operation) -> set[Operation]:
    """The ops that give a batch's statistics, if the write takes nothing else from the batch."""
    found, seen, stack = set(), set(), [write.inputs[1]]
    while stack:
        tensor = stack.pop()
        op = tensor.op
        is_scalar = tensor.shape.ndims == 0 and tensor.dtype != tf.resource
        if op in seen or is_scalar or op.type == "Const":
            continue
        seen.add(op)
        if _is_statistic(tensor, variable):
            found.add(op)
        elif op.inputs and (op.type == "ReadVariableOp" or not op.op_def.is_stateful):
            stack += op.inputs
        elif op is not variable:
            return set()
    # A fused kernel, or a v2 cond around one, may do the moving itself.
    moves = variable in seen or any(op.type != "Mean" for op in found)
    return found if moves else set()


def _is_statistic(tensor: Tensor, variable: Operation) -> bool:
    op = tensor.op
    if op.type.startswith("FusedBatchNorm"):
        return tensor.value_index > 0
    if op.type.endswith("If"):
        return "moving_" in variable.name
    axes = tf.get_static_value(op.inputs[1]) if op.type == "Mean" else None
    return axes is not None and 0 in np.ravel(axes)
