"""Has each worker update one share of a variable's elements, and keep that share of its slots."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from graphsync.analysis.op_types import ADAPTIVE_UPDATES
from graphsync.compat import tf
from graphsync.partition import roles
from graphsync.partition.layouts import PARTIAL
from graphsync.partition.nodes import Node, Out
from graphsync.partition.step import Step
from graphsync.partition.writer import Writer

BOUNDS = "bounds"  # Fed to each worker: the first element and the length of each of its shares.


class Update(NamedTuple):
    """One of an optimizer's own kernels. Its first inputs are the variable and the slots."""

    variable: Node
    slots: Sequence[Node]
    gradient: int  # Which of its inputs.

    @property
    def length(self) -> int:
        return tf.TensorShape(self.variable.attr("shape")).num_elements() or 0


def find(step: Step, readers: Mapping[Out, Sequence[tuple[Node, int]]]) -> dict[Node, Update]:
    """Those whose slots and whose summed gradient nothing else in the step needs."""
    found: dict[Node, Update] = {}
    if any("PyFunc" in node.type or node.type.startswith("Queue") for node in step.order):
        return found  # It might wait for a run that needs the slots, which waits for the workers.
    for node in step.order:
        if node.type in ADAPTIVE_UPDATES and not node.context:
            args = node.op.op_def.input_arg
            held = [g for g, a in zip(node.inputs, args) if a.is_ref or g.dtype == tf.resource]
            place = [arg.name for arg in args].index("grad")
            update = Update(held[0].node, [given.node for given in held[1:]], place)
            own = [*held[1:], node.inputs[place]]
            if (
                all(given.node.role == roles.VARIABLE for given in held)
                and all(len(readers[given]) == 1 and given not in step.fetches for given in own)
                and own[-1].layout == PARTIAL
                and update.length > 1
            ):
                found[node] = update
    return found


class Shards:
    def __init__(self, writer: Writer) -> None:
        self.lengths: list[int] = []  # Of the variables, in the order of BOUNDS.
        self.slots: dict[Node, str] = {}  # The plan's variable that has each one's share.
        self._writer = writer
        shape = tf.TensorShape([None]).as_proto()
        writer.add("Placeholder", [], writer.prefix + BOUNDS, dtype=tf.int32, shape=shape)

    def scatter(self, gradient: str, update: Update) -> str:
        dtype = update.variable.attr("dtype")
        flat = self._writer.add("Reshape", [gradient, self._writer.constant([-1])], T=dtype)
        return self._writer.collective(
            "scatter", [flat], [dtype], dtype.size * update.length, True
        )[0]

    def emit(
        self, node: Node, update: Update, inputs: Sequence[str], controls: Sequence[str], name: str
    ) -> None:
        """It ends in an assignment to the whole variable, which has the update's `name`."""
        writer, variable = self._writer, update.variable
        add, dtype = writer.add, variable.attr("dtype")
        is_ref = variable.type != "VarHandleOp"

        def read(link: str, after: Sequence[str]) -> str:
            if is_ref:
                return add("Identity", [link, *after], T=dtype)
            return add("ReadVariableOp", [link, *after], dtype=dtype)

        def assign(link: str, value: str, name: str | None = None) -> str:
            if is_ref:
                return add("Assign", [link, value], name, T=dtype, validate_shape=False)
            return add("AssignVariableOp", [link, value], name, dtype=dtype)

        flat = add("Reshape", [read(inputs[0], controls), writer.constant([-1])], T=dtype)
        own = add("Slice", [flat, *self._bounds(update.length)], T=dtype, Index=tf.int32)
        weights, *slots = map(self._share_of, [variable, *update.slots])
        self.slots.update(zip(update.slots, slots))
        given = [weights, *slots, *inputs[1 + len(slots) :], "^" + assign(weights, own)]
        new = read(weights, ["^" + add(node.type, given, like=node.op.node_def)])
        (flat,) = writer.collective("gather", [new], [dtype], dtype.size * update.length, True)
        shape = writer.constant(tf.TensorShape(variable.attr("shape")).as_list())
        assign(inputs[0], add("Reshape", [flat, shape], T=dtype), name)

    def _bounds(self, length: int) -> list[str]:
        writer, at = self._writer, 2 * len(self.lengths)
        self.lengths.append(length)
        pairs = [[writer.constant([place]), writer.constant([1])] for place in (at, at + 1)]
        fed = writer.prefix + BOUNDS
        return [writer.add("Slice", [fed, *pair], T=tf.int32, Index=tf.int32) for pair in pairs]

    def _share_of(self, variable: Node) -> str:
        """By its shared name, every plan finds the same memory."""
        return self._writer.add(
            variable.type,
            [],
            like=variable.op.node_def,
            shape=tf.TensorShape(None).as_proto(),
            shared_name=f"graphsync_share/{variable.name}",
        )
