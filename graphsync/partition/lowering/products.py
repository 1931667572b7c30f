"""Builds matrix products in which one matrix stays in shares, as in Megatron-LM.

Each worker multiplies by the rows of that matrix which it has, and the workers sum the results. A
share that begins or ends inside a row is filled up with zeros.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from graphsync.partition import cost
from graphsync.partition.candidates import Candidate
from graphsync.partition.inference.facts import NodeFacts
from graphsync.partition.layouts import Share
from graphsync.partition.lowering.numbers import Measure, Numbers
from graphsync.partition.lowering.writer import Writer
from graphsync.partition.rules.worker import Ref
from graphsync.partition.sharding import summed_axes
from graphsync.partition.step.nodes import Node


class _Run(NamedTuple):
    """Where a worker's run of elements lies among the whole rows that it touches."""

    ids: Ref  # Of those rows.
    before: Ref  # The elements of the first row that an earlier worker has.
    length: Ref


class Products:
    def __init__(self, writer: Writer, numbers: Numbers) -> None:
        self._writer, self._numbers, self._op = writer, numbers, writer.op

    def build(
        self,
        node: Node,
        own: NodeFacts,
        candidate: Candidate,
        name: str,
        inputs: Sequence[Ref],
        after: Sequence[str],
    ) -> None:
        """A node of that name then has the result of the MatMul, in the candidate's layout."""
        operands = [self._op("Identity", each, after=after) for each in inputs]
        (result,) = candidate.outputs
        if isinstance(result, Share):
            self._op("Identity", self._own_share(node, operands, result), name=name)
            return
        place, layout = next(
            (place, each) for place, each in enumerate(candidate.inputs) if isinstance(each, Share)
        )
        term = self._own_term(node, operands, place, layout)
        nbytes = cost.bytes_of(own.outputs[0], term.dtype)
        (total,) = self._writer.collective("sum", [term], nbytes, node.scope)
        self._op("Identity", total, name=name)

    def _own_term(self, node: Node, operands: list[Ref], place: int, layout: Share) -> Ref:
        """This worker's term of the whole result. The operand at that `place` is its share."""
        op, other, axes = self._op, 1 - place, summed_axes(node)
        ids, operands[place] = self._as_matrix(operands[place], layout)
        if axes[place] == 0:
            operands[other] = op("GatherV2", operands[other], ids, axes[other])
            return self._multiply(node, operands)
        # Each row of the share gives one row of the result, or else one column.
        found = self._multiply(node, operands)
        if place == 0:
            return op("UnsortedSegmentSum", found, ids, layout.shape[0])
        spread = op("UnsortedSegmentSum", op("Transpose", found, [1, 0]), ids, layout.shape[0])
        return op("Transpose", spread, [1, 0])

    def _own_share(self, node: Node, operands: Sequence[Ref], layout: Share) -> Ref:
        """This worker's share of the product of two whole matrices."""
        op, kept_axis = self._op, 1 - summed_axes(node)[0]

        def rows(ids: Ref) -> Ref:
            return self._multiply(node, [op("GatherV2", operands[0], ids, kept_axis), operands[1]])

        if layout.by_rows:
            return rows(self._own_ids(layout))
        run = self._own_run(layout)
        flat = op("Reshape", rows(run.ids), [-1])
        return op("Slice", flat, op("Pack", run.before), op("Pack", run.length))

    def _multiply(self, node: Node, operands: Sequence[Ref]) -> Ref:
        result = Ref(self._writer.name(node.type), node.dtypes[0])
        self._writer.write(node.definition, result.name, [each.name for each in operands])
        return result

    def _as_matrix(self, share: Ref, layout: Share) -> tuple[Ref, Ref]:
        """The ids of the rows that a share touches, and those rows."""
        if layout.by_rows:
            return self._own_ids(layout), share
        op, run, width = self._op, self._own_run(layout), layout.shape[1]
        rest = op("Sub", op("Mul", op("Size", run.ids), width), op("Add", run.before, run.length))
        filled = op("Pad", share, op("Reshape", op("Pack", run.before, rest), [1, 2]))
        return run.ids, op("Reshape", filled, [-1, width])

    def _own_ids(self, layout: Share) -> Ref:
        rank, size = (self._numbers.get(each, 1) for each in (Measure.RANK, Measure.WORKERS))
        return self._op("Range", self._op("Minimum", rank, layout.length), layout.length, size)

    def _own_run(self, layout: Share) -> _Run:
        op, width = self._op, layout.shape[1]
        first = self._numbers.get(Measure.FIRST_OF_SHARE, layout.length)
        length = self._numbers.get(Measure.COUNT_OF_SHARE, layout.length)
        last_row = op("FloorDiv", op("Sub", op("Add", first, length), 1), width)
        ids = op("Range", op("FloorDiv", first, width), op("Add", last_row, 1), 1)
        return _Run(ids, op("FloorMod", first, width), length)
