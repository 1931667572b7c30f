"""Recognizes the moving statistics of batch norm, whichever library has built them."""

from __future__ import annotations

from typing import Container, Iterable, Iterator

import numpy as np

from graphsync import compat
from graphsync.analysis import calls, provenance
from graphsync.analysis.calls import Nested
from graphsync.compat import Operation, Tensor, Variable, tf


def find(ops: Iterable[Operation], among: Iterable[Variable]) -> dict[Operation, set[Operation]]:
    """The variables that these ops move by one worker's rows, each with its batch statistics.

    A v2 cond or a call stands for the statistics that are computed inside it.
    """
    untrained = {variable.op for variable in among if _may_hold_statistics(variable)}
    if not untrained:
        return {}
    reductions = provenance.reductions_by_op(next(iter(untrained)).graph)
    found: dict[Operation, set[Operation]] = {}
    for op in ops:
        for variable, value in _assignments(op, (), untrained):
            sources = _statistics_in(value, variable, reductions)
            if sources:
                found.setdefault(variable, set()).update(sources)
    return found


def _may_hold_statistics(variable: Variable) -> bool:
    if not compat.is_variable(variable) or len(compat.components(variable)) != 1:
        return False
    if variable.trainable or provenance.may_drift(variable):
        return False
    return bool(variable.shape.ndims) and variable.shape.is_fully_defined()


def _assignments(
    op: Operation, callers: tuple[Operation, ...], variables: set[Operation]
) -> Iterator[tuple[Operation, Nested]]:
    """The `variables` that an op assigns, itself or in its functions, each with the value."""
    if op.type.startswith("Assign"):
        variable = calls.variable_of(Nested(op.inputs[0], callers))
        if variable in variables:
            yield variable, Nested(op.inputs[1], callers)
        return
    handles = [Nested(tensor, callers) for tensor in op.inputs if tensor.dtype == tf.resource]
    if not variables.isdisjoint(map(calls.variable_of, handles)):
        for function in calls.functions_of(op):
            for inner in function.get_operations():
                yield from _assignments(inner, (*callers, op), variables)


def _statistics_in(
    value: Nested, variable: Operation, reductions: Container[Operation]
) -> set[Operation]:
    """The ops that give a batch's statistics, if the value takes nothing else from the batch."""
    found: set[Operation] = set()
    seen, stack = set(), [value]
    is_moving = False
    while stack:
        nested = stack.pop()
        tensor, op = nested.tensor, nested.tensor.op
        is_scalar = tensor.shape.ndims == 0 and tensor.dtype != tf.resource
        key = nested.callers, op, tensor.value_index
        if key in seen or is_scalar or op.type == "Const":
            continue
        seen.add(key)
        if nested.outermost in reductions:
            return set()  # They are those of all workers already.
        passed_on = calls.passed_on(nested)
        if passed_on:
            stack += passed_on
        elif _is_statistic(tensor):
            found.add(nested.outermost)
            is_moving |= op.type != "Mean"  # A fused kernel may do the moving itself.
        elif op is variable:
            is_moving = True
        elif op.inputs and (op.type == "ReadVariableOp" or not op.op_def.is_stateful):
            stack += [Nested(source, nested.callers) for source in op.inputs]
        else:
            return set()
    return found if is_moving else set()


def _is_statistic(tensor: Tensor) -> bool:
    op = tensor.op
    if op.type.startswith("FusedBatchNorm"):
        return tensor.value_index > 0
    axes = tf.get_static_value(op.inputs[1]) if op.type == "Mean" else None
    return axes is not None and 0 in np.ravel(axes)
