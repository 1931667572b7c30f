"""Builds the nodes that work on a worker's share of a variable, or make and join such shares."""

from __future__ import annotations

from typing import Hashable, Sequence

from graphsync.analysis import op_types, share_rules
from graphsync.compat import tf
from graphsync.partition import sharding, sizes
from graphsync.partition.candidates import Candidate
from graphsync.partition.inference.facts import NodeFacts
from graphsync.partition.layouts import REPLICATED, Share
from graphsync.partition.lowering.numbers import Measure, Numbers
from graphsync.partition.lowering.writer import Writer
from graphsync.partition.rules.worker import Ref
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import Node
from graphsync.partition.step.roles import Role


class Shares:
    def __init__(self, writer: Writer, numbers: Numbers) -> None:
        self._writer, self._numbers, self._op = writer, numbers, writer.op

    def _rank_and_size(self, dtype: tf.DType = tf.int32) -> list[Ref]:
        found = [self._numbers.get(measure, 1) for measure in (Measure.RANK, Measure.WORKERS)]
        return [self._writer.cast(each, dtype) for each in found]

    # Changes of layout.

    def _places_by_owner(self, rows: int) -> Ref:
        """For each row of a table, its place once the workers' shares are put end to end."""
        op, (_, size) = self._op, self._rank_and_size()
        ids = op("Range", 0, rows, 1)
        owners = op("FloorMod", ids, size)
        longer = op("Minimum", owners, op("FloorMod", rows, size))
        firsts = op("Add", op("Mul", owners, op("FloorDiv", rows, size)), longer)
        return op("Add", firsts, op("FloorDiv", ids, size))

    def gather(self, share: Ref, layout: Share, bucket_key: Hashable) -> Ref:
        nbytes = layout.elements * share.dtype.base_dtype.size
        (joined,) = self._writer.collective("gather", [share], nbytes, bucket_key)
        if layout.by_rows:
            return self._op("GatherV2", joined, self._places_by_owner(layout.length), 0)
        return self._op("Reshape", joined, list(layout.shape))

    def scatter(self, term: Ref, layout: Share, bucket_key: Hashable) -> Ref:
        """This worker's share of the sum of all workers' terms."""
        op, nbytes = self._op, layout.elements * term.dtype.base_dtype.size
        if layout.by_rows:
            order = op("InvertPermutation", self._places_by_owner(layout.length))
            sent = op("GatherV2", term, order, 0)
        else:
            sent = op("Reshape", term, [-1])
        return self._writer.collective("scatter", [sent], nbytes, bucket_key)[0]

    def take(self, whole: Ref, layout: Share) -> Ref:
        op = self._op
        if layout.by_rows:
            rank, size = self._rank_and_size()
            ids = op("Range", op("Minimum", rank, layout.length), layout.length, size)
            return op("GatherV2", whole, ids, 0)
        measures = Measure.FIRST_OF_SHARE, Measure.COUNT_OF_SHARE
        bounds = [op("Pack", self._numbers.get(measure, layout.length)) for measure in measures]
        # A slice may be a view, which would keep all of the tensor alive.
        return op("DeepCopy", op("Slice", op("Reshape", whole, [-1]), *bounds))

    # Ops.

    def build(
        self,
        node: Node,
        own: NodeFacts,
        candidate: Candidate,
        name: str,
        inputs: list[Ref],
        after: Sequence[str],
    ) -> None:
        """A node of that name then has the op's outputs, and is done when the op is."""
        used = [*candidate.inputs, *candidate.outputs]
        layout = next(each for each in used if isinstance(each, Share))
        if node.role is Role.WRITE and candidate.inputs[0] is REPLICATED:
            self._update_whole_weights(node, layout, name, inputs, after)
        elif node.role is Role.WRITE:
            self._write(node, name, self._own_rows(node, own, layout, inputs), after)
        elif node.type in op_types.LOOKUPS:
            self._look_up(node, name, inputs, after)
        elif node.type in share_rules.REDUCTIONS:
            self._reduce(node, own, name, inputs[0], after)
        elif node.type in sharding.READ_THE_SHAPE:
            self._tell_shapes(node, candidate, name, inputs, after)
        elif node.type == "UnsortedSegmentSum":
            self._sum_own_rows(node, layout, name, inputs, after)
        elif node.type == "Reshape":
            self._writer.act("Identity", inputs[0], name=name, after=after)
        else:
            if node.type not in nodes.FLOW:
                inputs = list(map(self._scalar_if_single, inputs, [f.dims for f in own.inputs]))
            self._write(node, name, inputs, after)

    def _write(self, node: Node, name: str, inputs: Sequence[Ref], after: Sequence[str]) -> None:
        definition = node.definition
        if node.type in nodes.MERGES:
            definition = definition.changed(N=len(inputs))
        names = [each.name for each in inputs] + ["^" + each for each in after]
        self._writer.write(definition, name, names)

    def _scalar_if_single(self, tensor: Ref, dims: Sequence[sizes.Size] | None) -> Ref:
        """A tensor of one element as a scalar, since it may have more axes than a share."""
        is_single = bool(dims) and sizes.product(dims or ()) == 1
        return self._op("Reshape", tensor, []) if is_single else tensor

    def _own_rows(self, node: Node, own: NodeFacts, layout: Share, inputs: list[Ref]) -> list[Ref]:
        """The inputs of a sparse update, without the rows of other workers."""
        places = sharding.sparse_places(node)
        if places is None:
            return inputs
        op, (of_ids, of_values) = self._op, places
        ids = op("Reshape", inputs[of_ids], [-1])
        rank, size = self._rank_and_size(ids.dtype)
        mine = op("Reshape", op("Where", op("Equal", op("FloorMod", ids, size), rank)), [-1])
        result = list(inputs)
        result[of_ids] = op("FloorDiv", op("GatherV2", ids, mine, 0), size)
        if own.inputs[of_values].dims != ():  # A scalar serves for all rows.
            rows = op("Reshape", inputs[of_values], [-1, *layout.shape[1:]])
            result[of_values] = op("GatherV2", rows, mine, 0)
        return result

    def _sum_own_rows(
        self, node: Node, layout: Share, name: str, inputs: list[Ref], after: Sequence[str]
    ) -> None:
        """Sums only this worker's rows. The others get an id of -1, which the op leaves out."""
        op, writer, (values, ids, count) = self._op, self._writer, inputs
        rank, size = self._rank_and_size(ids.dtype)
        is_own = op("Equal", op("FloorMod", ids, size), rank)
        places = op("SelectV2", is_own, op("FloorDiv", ids, size), writer.constant(-1, ids.dtype))
        own_count = self._numbers.get(Measure.COUNT_OF_SHARE, layout.length)
        self._write(node, name, [values, places, writer.cast(own_count, count.dtype)], after)

    def _look_up(self, node: Node, name: str, inputs: list[Ref], after: Sequence[str]) -> None:
        """Each distinct id goes to its row's owner, and the row comes back."""
        op, writer, (table, ids, *rest) = self._op, self._writer, inputs
        distinct, places = writer.outputs("Unique", op("Reshape", ids, [-1]))
        _, size = self._rank_and_size(distinct.dtype)
        owners = writer.cast(op("FloorMod", distinct, size), tf.int32)
        workers = op("Range", 0, self._rank_and_size()[1], 1)
        is_owner = op("Equal", op("ExpandDims", workers, 1), owners)
        order = writer.cast(op("GatherV2", op("Where", is_owner), 1, 1), tf.int32)
        counts = op("Sum", writer.cast(is_owner, tf.int32), 1)
        wanted = op("FloorDiv", op("GatherV2", distinct, order, 0), size)
        asked, asked_counts = writer.collective("alltoall", [wanted, counts])
        found = Ref(writer.name(node.type), node.dtypes[0])
        self._write(node, found.name, [table, asked, *rest], after)
        rows, _ = writer.collective("alltoall", [found, asked_counts])
        places = op("GatherV2", op("InvertPermutation", order), places, 0)
        op("GatherV2", rows, op("Reshape", places, op("Shape", ids)), 0, name=name)

    def _reduce(
        self, node: Node, own: NodeFacts, name: str, share: Ref, after: Sequence[str]
    ) -> None:
        op, writer = self._op, self._writer
        flat = op("Reshape", share, [-1], after=after)
        part = op("L2Loss", flat) if node.type == "L2Loss" else op(node.type, flat, 0)
        sent = writer.cast(part, share_rules.dtype_to_send(part.dtype))
        (total,) = writer.collective(share_rules.REDUCTIONS[node.type], [sent], 8, node.scope)
        ones = [1] * len(own.outputs[0].dims or ())
        op("Reshape", writer.cast(total, part.dtype), ones, name=name)

    def _tell_shapes(
        self, node: Node, candidate: Candidate, name: str, inputs: list[Ref], after: Sequence[str]
    ) -> None:
        writer, results = self._writer, []
        for given, layout, dtype in zip(inputs, candidate.inputs, node.dtypes):
            if isinstance(layout, Share):
                shape = list(layout.shape)
                told = {"Size": layout.elements, "Rank": len(shape)}.get(node.type, shape)
                alive = writer.op("Identity", given).name
                results.append(writer.op("Identity", writer.constant(told, dtype), after=[alive]))
            else:
                results.append(writer.op("Shape", given, out_type=dtype))
        writer.act("IdentityN", *results, name=name, after=after)

    def _update_whole_weights(
        self, node: Node, layout: Share, name: str, inputs: Sequence[Ref], after: Sequence[str]
    ) -> None:
        """Writes an update in which only the slots are split.

        It ends in an assignment to the weights, under that name.
        """
        op, writer, variable = self._op, self._writer, node.inputs[0].node
        is_ref = variable.type != "VarHandleOp"

        def read(link: Ref, after: Sequence[str]) -> Ref:
            if is_ref:
                return op("Identity", link, after=after)
            return op("ReadVariableOp", link, after=after, dtype=variable.attr("dtype"))

        def assign(link: Ref, value: Ref, name: str | None = None) -> str:
            if is_ref:
                return writer.act("Assign", link, value, name=name, validate_shape=False)
            return writer.act("AssignVariableOp", link, value, name=name)

        scratch = Ref(writer.name(variable.type), variable.dtypes[0])
        changes = {"shape": tf.TensorShape(None), "shared_name": f"graphsync_own/{variable.name}"}
        writer.write(variable.definition.changed(**changes), scratch.name, ())
        is_set = assign(scratch, self.take(read(inputs[0], after), layout))
        applied = writer.name(node.type)
        self._write(node, applied, [scratch, *inputs[1:]], [is_set])
        assign(inputs[0], self.gather(read(scratch, [applied]), layout, node.scope), name)
