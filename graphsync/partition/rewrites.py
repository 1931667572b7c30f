"""Puts ops that cannot be split as they stand into a form that can."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.compat import tf
from graphsync.partition.nodes import Node, Out, current

# The gradient of a broadcast: a Sum over axes that are computed, and a Reshape.
SUM_TO_SHAPE = "SumToShape"


def rewrite(nodes: Sequence[Node]) -> None:
    for node in sorted(nodes, key=lambda each: each.serial):
        node.inputs = list(map(current, node.inputs))
        if node.type in ("PlaceholderWithDefault", "EnsureShape"):  # They name the whole shape.
            node.type, node.attrs = "Identity", {"T": node.dtypes[0]}
        elif node.type == "Reshape":
            total = node.inputs[0].node
            if (
                total.type == "Sum"
                and current(total.inputs[1]).node.type == "BroadcastGradientArgs"
            ):
                node.type, node.inputs = SUM_TO_SHAPE, [*total.inputs, node.inputs[1]]
                node.controls = node.controls + total.controls
        elif node.type.startswith("FusedBatchNorm") and node.attr("is_training"):
            parts = _BatchNorm(node)
            node.replace(parts.gradient() if "Grad" in node.type else parts.forward())


class _BatchNorm:
    """Taken apart, so that its statistics cover the whole batch.

    The gradient's reserve spaces are then the mean and the variance, as they are on a CPU.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._format = node, tf.compat.as_str(node.attr("data_format"))
        channels = self._format.index("C")
        self._axes = node.constant([axis for axis in range(len(self._format)) if axis != channels])
        self._per_channel = node.constant([-1] + [1] * (len(self._format) - channels - 1))
        self._one = node.constant(1, tf.float32)

    def _op(self, kind: str, *inputs: Out, **attrs: Any) -> Out:
        return Out(self._node.add(kind, inputs, **attrs))

    def _cast(self, value: Out, dtype: Any = tf.float32) -> Out:
        if value.dtype.base_dtype == dtype:
            return value
        return Out(
            self._node.add("Cast", [value], [dtype], SrcT=value.dtype.base_dtype, DstT=dtype)
        )

    def _first_input(self) -> Out:
        value = self._op("Identity", self._node.inputs[0])
        value.node.controls = self._node.controls
        return value

    def _spread(self, values: Out) -> Out:
        return self._op("Reshape", values, self._per_channel)

    def _count(self, x: Out, channels: Out) -> Out:
        sizes = [
            self._node.add("Size", [value], [tf.int64], T=value.dtype.base_dtype, out_type=tf.int64)
            for value in (x, channels)
        ]
        return self._cast(self._op("FloorDiv", *map(Out, sizes)))

    def forward(self) -> list[Out]:
        node, op, x = self._node, self._op, self._first_input()
        wide = self._cast(x)
        mean = op("Mean", wide, self._axes)
        variance = op("Mean", op("SquaredDifference", wide, self._spread(mean)), self._axes)
        names = ["T", "epsilon", "data_format"] + ["U"] * (node.type != "FusedBatchNorm")
        attrs = {name: node.attr(name) for name in names}
        inputs = [x, *node.inputs[1:3], mean, variance]
        normalized = node.add(node.type, inputs, node.dtypes, is_training=False, **attrs)
        normalized.shapes[0] = node.shapes[0]
        count = self._count(x, mean)
        correction = op("RealDiv", count, op("Maximum", op("Sub", count, self._one), self._one))
        statistics = [mean, op("Mul", variance, correction)]
        factor = node.attr("exponential_avg_factor", 1.0)
        if factor != 1:
            weights = [node.constant(weight, tf.float32) for weight in (factor, 1 - factor)]
            statistics = [
                op("AddV2", op("Mul", new, weights[0]), op("Mul", old, weights[1]))
                for new, old in zip(statistics, node.inputs[3:])
            ]
        return [Out(normalized), *statistics, mean, variance, mean][: len(node.dtypes)]

    def gradient(self) -> list[Out]:
        node, op, spread = self._node, self._op, self._spread
        dy, x, (scale, mean, variance) = self._first_input(), node.inputs[1], node.inputs[2:5]
        dy, centred = self._cast(dy), op("Sub", self._cast(x), spread(mean))
        epsilon = node.constant(node.attr("epsilon"), tf.float32)
        inverse = op("Rsqrt", op("AddV2", variance, epsilon))
        of_offset = op("Sum", dy, self._axes)
        of_scale = op("Mul", op("Sum", op("Mul", dy, centred), self._axes), inverse)
        count = self._count(x, mean)
        slope = op("RealDiv", op("Mul", of_scale, inverse), count)
        rest = op("Sub", dy, spread(op("RealDiv", of_offset, count)))
        rest = op("Sub", rest, op("Mul", centred, spread(slope)))
        of_x = self._cast(op("Mul", rest, spread(op("Mul", inverse, scale))), node.dtypes[0])
        unused = node.constant([], tf.float32)
        return [of_x, of_scale, of_offset, unused, unused]
