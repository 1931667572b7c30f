"""Has each worker update one share of a variable's elements, and keep that share of its slots."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from graphsync.analysis.op_types import ADAPTIVE_UPDATES
from graphsync.compat import tf
from graphsync.partition.candidates import Candidate
from graphsync.partition.layouts import ALL_ELEMENTS, SUM, Split
from graphsync.partition.step.nodes import TOP_LEVEL, Node
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Step


class Update(NamedTuple):
    """One of an optimizer's own kernels. Its first inputs are the variable and the slots."""

    variable: Node
    slots: Sequence[Node]
    gradient: int  # Which of its inputs.

    @property
    def length(self) -> int:
        return tf.TensorShape(self.variable.attr("shape")).num_elements() or 0


def update_of(node: Node) -> Update:
    args = node.definition.op_def.input_arg
    held = [g.node for g, arg in zip(node.inputs, args) if arg.is_ref or g.dtype == tf.resource]
    return Update(held[0], held[1:], [arg.name for arg in args].index("grad"))


def find(step: Step, assignment: Mapping[Node, Candidate]) -> dict[Node, Update]:
    """Those whose slots and whose summed gradient nothing else in the step needs."""
    if any(node.role is Role.EFFECT for node in assignment):
        return {}  # It might wait for a run that needs the slots, which waits for the workers.
    found = {}
    for node in assignment:
        if node.type in ADAPTIVE_UPDATES and node.scope is TOP_LEVEL:
            update = update_of(node)
            gradient = node.inputs[update.gradient]
            own = [*(slot.outputs[0] for slot in update.slots), gradient]
            if (
                all(each.role is Role.VARIABLE for each in [update.variable, *update.slots])
                and all(len(step.readers[each]) == 1 and each not in step.fetches for each in own)
                and assignment[gradient.node].outputs[gradient.port] == SUM
                and update.length > 1
            ):
                found[node] = update
    return found


def shard(
    assignment: Mapping[Node, Candidate], updates: Mapping[Node, Update]
) -> dict[Node, Candidate]:
    """Those updates then ask for a share of their gradient's elements."""
    result = dict(assignment)
    for node, update in updates.items():
        inputs = list(assignment[node].inputs)
        inputs[update.gradient] = Split(ALL_ELEMENTS, 1, update.length, 1)
        result[node] = assignment[node]._replace(inputs=inputs)
    return result
