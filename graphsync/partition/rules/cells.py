"""Recurrent cells and layers that are one op each. `n` is the batch, and `t` is the time."""

from __future__ import annotations

from typing import Any

from graphsync.partition import sizes
from graphsync.partition.rules.op import Op
from graphsync.partition.rules.table import Factors, Private, rule
from graphsync.partition.sizes import Size


def _operations(op: Op, data: int, *weights: int) -> Size:
    """Each vector of the data meets each weight once, and twice in a gradient's op."""
    vectors = sizes.product(op.dims(data)[:-1])
    count = sum(sizes.estimate(sizes.product(op.inputs[place].dims or ())) for place in weights)
    return sizes.product([4 if "Grad" in op.type or "Backprop" in op.type else 2, vectors, count])


@rule("LSTMBlockCell")
def lstm_cell(op: Op) -> Factors:
    return Factors(["n.", "nh", "nh"], ["nh"] * 7, whole="h", operations=_operations(op, 0, 3))


@rule("LSTMBlockCellGrad")
def lstm_cell_gradient(op: Op) -> Factors:
    inputs = ["n.", "nh", "nh", *[None] * 5, *["nh"] * 8]
    return Factors(inputs, ["nh", "n.", "h", "h", "h"], whole="h")


@rule("GRUBlockCell")
def gru_cell(op: Op) -> Factors:
    return Factors(["n.", "nh"], ["nh"] * 4, whole="h", operations=_operations(op, 0, 2, 3))


@rule("GRUBlockCellGrad")
def gru_cell_gradient(op: Op) -> Factors:
    inputs = ["nx", "nh", *[None] * 4, *["nh"] * 4]
    return Factors(inputs, ["nx", "nh", "nh", "n."], "xh", operations=_operations(op, 0, 2, 3))


@rule("BlockLSTM BlockLSTMV2")
def lstm(op: Op) -> Factors:
    inputs = [None, "tn.", "nh", "nh"]
    return Factors(inputs, ["tnh"] * 7, whole="th", operations=_operations(op, 1, 4))


@rule("BlockLSTMGrad BlockLSTMGradV2")
def lstm_gradient(op: Op) -> Factors:
    inputs = [None, "tnx", "nh", "nh", *[None] * 5, *["tnh"] * 9]
    outputs = ["tnx", "nh", "nh", "..", "h", "h", "h", "."]
    return Factors(inputs, outputs, whole="txh", operations=_operations(op, 1, 4))


def _cudnn_axes(op: Op) -> tuple[str, str, list[Any]]:
    """The axes of the input, of the output, and of the two states. Only an LSTM uses its second."""
    is_time_major = op.attr("time_major", True)
    states: list[Any] = ["lnh", "lnc"] if is_time_major else ["nlh", "nlc"]
    if op.attr("rnn_mode") != b"lstm":
        states[1] = None
    return ("tnx", "tn.", states) if is_time_major else ("ntx", "nt.", states)


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def cudnn_rnn(op: Op) -> Factors:
    data, result, states = _cudnn_axes(op)
    inputs = [data, *states, None, "n"][: len(op.inputs)]
    outputs = [result, *states, Private, Private][: op.output_count]
    return Factors(inputs, outputs, whole="txlhc", operations=_operations(op, 0, 3))


@rule("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def cudnn_rnn_gradient(op: Op) -> Factors:
    data, result, states = _cudnn_axes(op)
    lengths = ["n"] if op.type.endswith("V3") else []
    inputs = [data, *states, "p", *lengths, result, *states, result, *states, Private, Private]
    work = _operations(op, 0, 3)
    return Factors(inputs[: len(op.inputs)], [data, *states, "p"], "txlhcp", operations=work)
