"""Convolutions, pooling, normalization, losses and cells. Each treats its rows apart."""

from __future__ import annotations

from typing import Any

from graphsync.partition.nodes import Node
from graphsync.partition.rules.table import Axes, Sizes, labels, rule


def _image(op: Node) -> list[Any]:
    return ["rows"] + [None] * (4 if "3D" in op.type else 3)


def _with_sizes(op: Node, name: str) -> list[Any]:
    return ["rows", *((name, axis) for axis in range(1, len(_image(op))))]


@rule("Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool LRN")
@rule("ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad DepthToSpace SpaceToDepth")
def on_images(op: Node) -> Axes | None:
    is_plain = op.inputs[0].dims is None or op.inputs[0].rank == len(_image(op))
    is_plain &= all((op.attr(name) or [1])[0] == 1 for name in ("ksize", "strides"))
    return Axes([_image(op)], [_image(op)]) if is_plain else None


@rule("MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad LRNGrad ResizeBilinearGrad")
def on_several_images(op: Node) -> Axes:
    return Axes([_image(op)] * len(op.inputs), [_image(op)])


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput AvgPoolGrad")
def input_gradient(op: Node) -> Axes | None:
    result = _with_sizes(op, "input")
    if len(op.inputs[0].value) != len(result):
        return None
    inputs: list[Any] = [Sizes(result), *[None] * (len(op.inputs) - 2), _image(op)]
    return Axes(inputs, [result], result[1:])


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(op: Node) -> Axes:
    """Each worker's rows contribute one term of the sum."""
    result = list(range(len(_image(op))))
    return Axes([_image(op), Sizes(result), _image(op)], [result], result)


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(op: Node) -> Axes:
    """With given statistics: in training it has been taken apart."""
    data = labels(op.inputs[0])
    return Axes([data], [data, *[None] * (len(op.dtypes) - 1)], data[1:])


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def batch_norm_gradient(op: Node) -> Axes:
    data = labels(op.inputs[1])
    return Axes([data, data], [data, [None], [None], None, None], data[1:])


@rule("Softmax LogSoftmax")
def softmax(op: Node) -> Axes:
    data = labels(op.inputs[0])
    return Axes([data], [data], data[-1:])


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Node) -> Axes:
    inputs = [[None if given.dims and given.dims[0] == 1 else 0, 1] for given in op.inputs]
    return Axes(inputs, [[0], [0, 1]], [1])


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Node) -> Axes:
    return Axes([[0, 1], [0]], [[0], [0, 1]], [1])


@rule("InTopK InTopKV2")
def in_top_k(op: Node) -> Axes:
    return Axes([[0, None], [0]], [[0]])


@rule("LSTMBlockCell")
def lstm_cell(op: Node) -> Axes:
    state = [0, 1]
    return Axes([[0, None], state, state], [state] * 7, [1])


@rule("LSTMBlockCellGrad")
def lstm_cell_gradient(op: Node) -> Axes:
    state = [0, 1]
    inputs = [[0, None], state, state, *[None] * 5, *[state] * 8]
    return Axes(inputs, [state, [0, None], [1], [1], [1]], [1])
