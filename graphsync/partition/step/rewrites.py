"""Puts ops that cannot be split as they stand into a form that can."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from graphsync.compat import tf
from graphsync.partition import definitions
from graphsync.partition.definitions import Definition
from graphsync.partition.rules.composites import DISTINCT, INDEX_OF, SUM_TO_SHAPE
from graphsync.partition.step.nodes import Node, Out, current


def rewrite(order: Sequence[Node], takes_apart: bool) -> bool:
    """Returns whether it has changed anything. Only if it `takes_apart` is any op made slower."""
    wanted = [node for node in order if node.type in _REWRITES]
    if not takes_apart:
        wanted = [node for node in wanted if _REWRITES[node.type] not in (_batch_norm, _unique)]
    for node in wanted:
        node.inputs = list(map(current, node.inputs))
        _REWRITES[node.type](node)
    return bool(wanted)


def _composite(op_type: str, dtype: tf.DType, like: Node) -> Definition:
    """The definition of one of the types of op that rules/composites.py has."""
    return Definition(tf.NodeDef(op=op_type, device=like.definition.device), [dtype], None)


def _replace(node: Node, outputs: Sequence[Out], same: int | None = None) -> None:
    """The first `same` of the new outputs, or else all, have the values of the old."""
    for old, new in list(zip(node.outputs, outputs))[:same]:
        new.node.origins = {**new.node.origins, new.port: old.name}
    node.replace(outputs)


def _default(node: Node) -> None:
    """Its attribute names the whole shape, and nothing checks it."""
    node.redefine(definitions.define("Identity", node.dtypes))


def _sum_to_shape(node: Node) -> None:
    """The gradient of a broadcast is a Sum over axes that are computed, and a Reshape."""
    total = node.inputs[0].node
    if total.type != "Sum":
        return
    axes = current(total.inputs[1])
    if axes.node.type == "BroadcastGradientArgs":
        shapes = axes.node.inputs[axes.port], axes.node.inputs[1 - axes.port]
        node.inputs = [total.inputs[0], axes, node.inputs[1], *shapes]
        node.controls = [*node.controls, *total.controls]
        node.redefine(_composite(SUM_TO_SHAPE, node.dtypes[0], node))


def _unique(node: Node) -> None:
    """Each worker finds its own distinct ids, and later their places among those of all."""
    ids = node.inputs[0]
    if not ids.dtype.is_integer:
        return
    own = node.add_defined(_composite(DISTINCT, node.dtypes[0], node), ids)
    own.controls = node.controls
    distinct = Out(node.add("Unique", Out(own)))
    places = node.add_defined(_composite(INDEX_OF, node.dtypes[1], node), distinct, ids)
    _replace(node, [distinct, Out(places)])


def _identities(node: Node) -> None:
    """Each of its tensors may then have a layout of its own."""
    gate = node.add("NoOp")
    gate.controls = [*node.controls, *(node.add("Identity", given) for given in node.inputs)]
    results = [node.add("Identity", given) for given in node.inputs]
    for result in results:
        result.controls = [gate]
    _replace(node, list(map(Out, results)))


def _print(node: Node) -> None:
    """The chief needs what is printed, and not the tensor that is passed on."""
    passed = node.add("Identity", node.inputs[0])
    passed.controls = node.controls
    dummy = node.constant(0)
    dummy.node.controls = [passed]
    attrs = {name: node.attr(name) for name in ("message", "first_n", "summarize")}
    result = node.add("Identity", Out(passed))
    result.controls = [node.add("Print", dummy, *node.inputs[1:], **attrs)]
    _replace(node, [Out(result)])


def _accumulate(node: Node) -> None:
    """Rewrites AccumulateNV2, which would sum into a temporary variable of the whole shape."""
    node.redefine(definitions.define("AddN", tuple(given.dtype for given in node.inputs)))


def _batch_norm(node: Node) -> None:
    if node.attr("is_training"):
        parts = _BatchNorm(node)
        _replace(node, parts.gradient() if "Grad" in node.type else parts.forward(), same=3)


_REWRITES: dict[str, Callable[[Node], None]] = {
    "AccumulateNV2": _accumulate,
    "IdentityN": _identities,
    "PlaceholderWithDefault": _default,
    "Print": _print,
    "Reshape": _sum_to_shape,
    "Unique": _unique,
    **{
        f"FusedBatchNorm{direction}{version}": _batch_norm
        for direction in ("", "Grad")
        for version in ("", "V2", "V3")
    },
}
TYPES = frozenset(_REWRITES)


class _BatchNorm:
    """A fused batch norm in training, taken apart so that its statistics cover all rows.

    The gradient's reserve spaces are then the mean and the variance, as they are on a CPU.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._format = node, tf.compat.as_str(node.attr("data_format"))
        channels = self._format.index("C")
        self._axes = node.constant([axis for axis in range(len(self._format)) if axis != channels])
        self._per_channel = node.constant([-1] + [1] * (len(self._format) - channels - 1))
        self._one = node.constant(1, tf.float32)

    def _op(self, op_type: str, *inputs: Out, **attrs: Any) -> Out:
        return Out(self._node.add(op_type, *inputs, **attrs))

    def _cast(self, value: Out, dtype: tf.DType = tf.float32) -> Out:
        if value.dtype.base_dtype == dtype:
            return value
        return self._op("Cast", value, DstT=dtype)

    def _first_input(self) -> Out:
        value = self._op("Identity", self._node.inputs[0])
        value.node.controls = self._node.controls
        return value

    def _spread(self, values: Out) -> Out:
        return self._op("Reshape", values, self._per_channel)

    def _count(self, x: Out, channels: Out) -> Out:
        sizes = [self._op("Size", value, out_type=tf.int64) for value in (x, channels)]
        return self._cast(self._op("FloorDiv", *sizes))

    def forward(self) -> list[Out]:
        node, op, x = self._node, self._op, self._first_input()
        wide = self._cast(x)
        mean = op("Mean", wide, self._axes)
        variance = op("Mean", op("SquaredDifference", wide, self._spread(mean)), self._axes)
        attrs = {name: node.attr(name) for name in ("epsilon", "data_format")}
        inputs = [x, *node.inputs[1:3], mean, variance]
        normalized = node.add(node.type, *inputs, is_training=False, **attrs)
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
        unused.node.controls = [dy.node]
        return [of_x, of_scale, of_offset, unused, unused]
