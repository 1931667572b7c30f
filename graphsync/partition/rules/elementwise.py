"""Ops that compute each element by itself."""

from __future__ import annotations

from graphsync.analysis import op_types
from graphsync.compat import tf
from graphsync.partition.rules.op import Op, axis_in
from graphsync.partition.rules.table import Factors, Sizes, broadcast, broadcast_result, rule
from graphsync.partition.rules.worker import Ref, Worker

_RARER = """
    Acosh Angle ApproximateEqual Asinh Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1
    BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Betainc BitwiseAnd BitwiseOr BitwiseXor
    CheckNumericsV2 Complex ComplexAbs Conj Dawsn Erfinv Expint FakeQuantWithMinMaxArgs
    FakeQuantWithMinMaxArgsGradient FresnelCos FresnelSin Igamma IgammaGradA Igammac Imag Inv
    InvGrad Invert Mod Ndtri NextAfter Polygamma RandomGammaGrad Real Spence TruncateDiv TruncateMod
    Xlog1py Zeta
"""


@rule(op_types.NONLINEAR + _RARER)
def elementwise(op: Op) -> Factors:
    rank = max(op.rank(place) for place in range(len(op.inputs)))
    inputs = [broadcast(op.dims(place), rank) for place in range(len(op.inputs))]
    return Factors(inputs, [broadcast_result(inputs, rank)], broadcasts=True)


@rule(op_types.LINEAR)
def linear(op: Op) -> Factors:
    return elementwise(op)._replace(linear=len(op.inputs), broadcasts=op.type != "AddN")


@rule("Select")
def select(op: Op) -> Factors:
    """Its condition may have fewer axes, and those are the first ones."""
    return Factors([op.labels(place) for place in range(3)], [op.labels(1)])


@rule("BiasAdd BiasAddV1")
def bias_add(op: Op) -> Factors:
    data = op.labels(0, at_least=2)
    return Factors([data, [data[1 if op.attr("data_format") == b"NCHW" else -1]]], [data])


@rule("Fill")
def fill(op: Op) -> Factors:
    result = range(len(op.value(0)))
    return Factors([Sizes(result)], [result])


@rule("BroadcastTo")
def broadcast_to(op: Op) -> Factors:
    result = range(len(op.value(1)))
    return Factors([broadcast(op.dims(0), len(result)), Sizes(result)], [result], broadcasts=True)


@rule("EnsureShape")
def ensure_shape(op: Op) -> Factors:
    """An axis for which it names a length is split only if it is sure to have that length."""
    data, shape = op.labels(0), tf.TensorShape(op.attr("shape"))
    wanted = shape.as_list() if shape.ndims == len(data) else [None] * len(data)

    def opened(axis: int) -> object:
        def local(worker: Worker, value: Ref) -> list[Ref]:
            rest = [None if each == axis else size for each, size in enumerate(wanted)]
            return worker.original(value, shape=tf.TensorShape(rest))

        return local

    whole = [axis for axis in data if wanted[axis] not in (None, op.dims(0)[axis])]
    local = {axis: opened(axis) for axis in data if wanted[axis] is not None}
    return Factors([data], [data], whole, local=local)  # type: ignore[arg-type]


@rule("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(op: Op) -> Factors:
    data = op.labels(0)
    return Factors([data], [data], data[-1:] if "PerChannel" in op.type else ())


@rule("FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quantize_gradient(op: Op) -> Factors:
    data = op.labels(0)
    channels = data[-1:] if "PerChannel" in op.type else []
    return Factors([data, data], [data, channels, channels], channels)


@rule("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def quantize(op: Op) -> Factors:
    """Unless it is given its range, it takes that from all the elements."""
    data, axis = op.labels(0), op.attr("axis", -1)
    channels = [] if axis == -1 else [axis_in(axis, len(data))]
    return Factors([data], [data], channels if op.attr("range_given") else data)


@rule("QuantizeAndDequantizeV4Grad")
def quantize_gradient(op: Op) -> Factors:
    """The gradients of the range are zeros."""
    data = op.labels(0)
    return Factors([data, data], [data, None, None], () if op.attr("axis") == -1 else data)
