"""Builds one worker's part of one op."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.compat import tf
from graphsync.partition import definitions, sizes
from graphsync.partition.candidates import Candidate, Cut
from graphsync.partition.inference.facts import NodeFacts
from graphsync.partition.lowering.lowered import Stream
from graphsync.partition.lowering.numbers import Measure, Numbers
from graphsync.partition.lowering.writer import Writer, tensor_of
from graphsync.partition.rules.composites import BUILDERS
from graphsync.partition.rules.worker import Ref, Worker
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import Node
from graphsync.partition.step.roles import Role

# For each draw that can begin anywhere in its stream, the op that takes the generator's state.
SKIPPING_DRAWS = {
    "RandomUniform": "StatefulUniform",
    "RandomStandardNormal": "StatefulStandardNormalV2",
}
_PHILOX = 1


class _Worker(Worker):
    def __init__(self, writer: Writer, numbers: Numbers, node: Node, cut: Cut | None) -> None:
        self._writer, self._numbers, self._node, self._cut = writer, numbers, node, cut

    def op(self, op_type: str, *inputs: Ref | int | list[int], **attrs: Any) -> Ref:
        return self._writer.op(op_type, *inputs, **attrs)

    def outputs(self, op_type: str, *inputs: Ref, **attrs: Any) -> list[Ref]:
        return self._writer.outputs(op_type, *inputs, **attrs)

    def original(self, *inputs: Ref, **attrs: Any) -> list[Ref]:
        node, name = self._node, self._writer.name(self._node.type)
        self._writer.write(node.definition.changed(**attrs), name, [each.name for each in inputs])
        return [Ref(tensor_of(name, port), dtype) for port, dtype in enumerate(node.dtypes)]

    def constant(self, value: Any, dtype: tf.DType) -> Ref:
        return self._writer.constant(value, dtype.base_dtype)

    def share(self, dtype: tf.DType) -> Ref:
        assert self._cut is not None
        return self._numbers.share(self._cut.factor, dtype)

    def run(self) -> tuple[Ref, Ref, Ref]:
        assert self._cut is not None and self._cut.inner is not None
        get, factor, inner = self._numbers.get, self._cut.factor, self._cut.inner
        first, count, total = (
            self.op("Mul", get(measure, factor), get(Measure.TOTAL, inner))
            for measure in (Measure.FIRST, Measure.COUNT, Measure.TOTAL)
        )
        return first, count, total


class Operations:
    def __init__(self, writer: Writer, numbers: Numbers) -> None:
        self.streams: list[Stream] = []
        self._writer, self._numbers = writer, numbers

    def build(
        self,
        node: Node,
        own: NodeFacts,
        candidate: Candidate,
        name: str,
        inputs: list[Ref],
        after: Sequence[str],
    ) -> None:
        """Builds the op.

        A node of that name then has the op's outputs, and is done when the op is.
        """
        writer, cut = self._writer, candidate.cut
        definition, builder = node.definition, BUILDERS.get(node.type)
        if node.type in nodes.MERGES and len(inputs) < len(node.inputs):
            definition = definition.changed(N=len(inputs))
        elif cut is not None and node.role is Role.CONTAINER:
            definition = _opened(node, cut)
        elif cut is not None and own.factors is not None:
            builder = own.factors.local.get(cut.label, builder)
        if builder is None:
            writer.write(
                definition, name, [each.name for each in inputs] + ["^" + each for each in after]
            )
            return
        if after:
            inputs[0] = writer.op("Identity", inputs[0], after=after)
        results = builder(_Worker(writer, self._numbers, node, cut), *inputs)
        results = list(map(writer.cast, results, node.dtypes))
        writer.act("Identity" if len(results) == 1 else "IdentityN", *results, name=name)

    def draw_own_rows(
        self,
        node: Node,
        own: NodeFacts,
        cut: Cut | None,
        name: str,
        shape: Ref,
        after: Sequence[str],
    ) -> None:
        """Builds a draw of a worker's own rows, from a state that is fed.

        With no `cut`, of all rows.
        """
        writer = self._writer
        state = writer.placeholder(tf.int64, [3])
        generator = Ref(writer.name("VarHandleOp"), tf.resource)
        handle = definitions.define("VarHandleOp", (), dtype=tf.int64, shared_name=generator.name)
        writer.write(handle.changed(shape=tf.TensorShape([3])), generator.name, ())
        is_set = writer.act("AssignVariableOp", generator, state)
        inputs = generator, writer.constant(_PHILOX, tf.int64), shape
        writer.act(
            SKIPPING_DRAWS[node.type], *inputs, name=name, after=[is_set, *after], dtype=tf.float32
        )
        dims = own.outputs[0].dims or ()
        rows = 1 if cut is None else cut.factor
        each = sizes.divide(sizes.product(dims), rows)
        assert each is not None
        self.streams.append(Stream(node, state.name, dims, rows, each))


def _opened(node: Node, cut: Cut) -> definitions.Definition:
    """A container's op, with no length in its attributes for the axis that is split."""

    def opened(proto: tf.TensorShape) -> tf.TensorShape:
        shape = tf.TensorShape(proto)
        if shape.ndims is None:
            return shape
        return tf.TensorShape(
            [None if a == cut.label else n for a, n in enumerate(shape.as_list())]
        )

    if node.attr("element_shape") is not None:
        return node.definition.changed(element_shape=opened(node.attr("element_shape")))
    if node.attr("output_shapes"):
        return node.definition.changed(output_shapes=list(map(opened, node.attr("output_shapes"))))
    return node.definition
