"""Ops that compute each element by itself."""

from __future__ import annotations

from graphsync.analysis import op_types
from graphsync.partition.nodes import Node
from graphsync.partition.rules.table import Axes, Sizes, broadcast, labels, rule


@rule(op_types.OTHERS)
def elementwise(op: Node) -> Axes:
    rank = max(given.rank for given in op.inputs)
    inputs = [broadcast(given.dims, rank) for given in op.inputs]
    ones = {axis: 1 for axis in range(rank) if not any(axis in each for each in inputs)}
    return Axes(inputs, [range(rank)], sizes=ones)


@rule(op_types.SUMS)
def linear(op: Node) -> Axes:
    return elementwise(op)._replace(linear=len(op.inputs))


@rule("Select")
def select(op: Node) -> Axes:
    """Its condition may have fewer axes, and those are the first ones."""
    return Axes([labels(given) for given in op.inputs], [labels(op.inputs[1])])


@rule("BiasAdd")
def bias_add(op: Node) -> Axes:
    data = labels(op.inputs[0])
    return Axes([data, [data[1 if op.attr("data_format") == b"NCHW" else -1]]], [data])


@rule("Fill RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt")
def from_a_shape(op: Node) -> Axes:
    """Only a draw with no seed is ever split."""
    result = range(len(op.inputs[0].value))
    return Axes([Sizes(result)], [result])


@rule("BroadcastTo")
def broadcast_to(op: Node) -> Axes:
    result = range(len(op.inputs[1].value))
    return Axes([broadcast(op.inputs[0].dims, len(result)), Sizes(result)], [result])
