"""Has a loop's gradient compute each turn's activations again, and not take them from stacks.

TensorFlow pushes every tensor that the gradient needs onto a stack of its own, in every turn. For
an LSTM those are a dozen, and all follow from three: the two states and the input. Here the stacks
carry only such tensors, and the gradient's loop repeats the rest of the turn.
"""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from graphsync.analysis import ancestry
from graphsync.partition.definitions import is_number
from graphsync.partition.step import handles, nodes, roles, scopes
from graphsync.partition.step.nodes import Node, Out, Scope

_PUSHES = ("StackPushV2", "TensorListPushBack")
_POPS = ("StackPopV2", "TensorListPopBack")
_MAKERS = ("StackV2", "EmptyTensorList")


class _Stack(NamedTuple):
    maker: Node
    push: Node
    pop: Node

    @property
    def pushed(self) -> Out:
        return _without_identities(self.push.inputs[1])

    @property
    def popped(self) -> Out:
        return self.pop.outputs[-1]


def recompute(order: Sequence[Node]) -> bool:
    """Returns whether it has changed anything."""
    scopes.assign(order)
    replaced: dict[Out, Out] = {}
    for stacks in _stacks_by_loop(order):
        before = nodes.reachable(stack.pop for stack in stacks)
        if not any(ancestry.is_write_type(node.type) for node in before):
            replaced.update(_Turn(order, stacks).rewire())
    for node in order:
        node.inputs = [replaced.get(given, given) for given in node.inputs]
    return bool(replaced)


def _stacks_by_loop(order: Sequence[Node]) -> list[list[_Stack]]:
    """The stacks that lead from the body of one outermost loop to that of another."""
    linked = handles.link(order)
    users: dict[Out, list[Node]] = collections.defaultdict(list)
    for node in order:
        if node.type.startswith(handles.CONTAINER_PREFIXES):
            users[linked.container_of(node)].append(node)
    found: dict[tuple[Scope, Scope], list[_Stack]] = collections.defaultdict(list)
    for ops in users.values():
        kinds = [[op for op in ops if op.type in types] for types in (_MAKERS, _PUSHES, _POPS)]
        if len(ops) == 3 and all(kinds):
            stack = _Stack(*(kind[0] for kind in kinds))
            ends = stack.push.scope, stack.pop.scope
            is_in_body = all(len(each.frames) == len(each.conditions) == 1 for each in ends)
            if is_in_body and is_number(stack.popped.dtype):
                found[ends].append(stack)
    return list(found.values())


def _without_identities(tensor: Out) -> Out:
    while tensor.node.type == "Identity":
        tensor = tensor.node.inputs[0]
    return tensor


class _Turn:
    """One turn of a loop, and its copy in the gradient's loop."""

    def __init__(self, order: Sequence[Node], stacks: Sequence[_Stack]) -> None:
        self._stacks, self._anchor = stacks, stacks[0].pop
        self._frames = stacks[0].push.scope.frames
        self._copies = {s.pushed: s.popped for s in stacks if not s.popped.dtype.is_floating}
        self._repeatable: dict[Node, None] = {}  # In order.
        for node in order:
            if node.scope.frames == self._frames and self._can_repeat(node):
                self._repeatable[node] = None
        self._entry = next(
            node
            for node in order
            if node.type in nodes.ENTERS and node.scope.frames == self._anchor.scope.frames
        )

    def _can_repeat(self, node: Node) -> bool:
        if nodes.is_invariant(node):
            return not node.controls
        if node.type in nodes.FLOW or node.type.startswith(handles.CONTAINER_PREFIXES):
            return False
        if roles.has_state(node) and node.type != "ReadVariableOp":
            return False
        return all(
            given.node in self._repeatable or given in self._copies or given.dtype.is_floating
            for given in map(_without_identities, node.inputs)
        )

    def _sources(self, node: Node) -> list[Out]:
        """The node's inputs in the turn that the gradient's loop does not have yet."""
        inputs = [] if nodes.is_invariant(node) else map(_without_identities, node.inputs)
        return [given for given in inputs if given not in self._copies]

    def rewire(self) -> dict[Out, Out]:
        """Returns what is to replace the tensors that were popped."""
        floats = [stack for stack in self._stacks if stack.popped.dtype.is_floating]
        spare = [stack for stack in floats if stack.pushed.node in self._repeatable]
        self._copies.update((s.pushed, s.popped) for s in floats if s not in spare)
        needed = nodes.reachable(
            (stack.pushed.node for stack in spare),
            lambda node: [g.node for g in self._sources(node) if g.node in self._repeatable],
        )
        repeated = [node for node in self._repeatable if node in needed]
        sources = [given for node in repeated for given in self._sources(node)]
        starts = list(dict.fromkeys(g for g in sources if g.node not in self._repeatable))
        carried = [*starts, *(stack.pushed for stack in floats if stack not in spare)]
        dtypes = {tensor.dtype for tensor in [*carried, *(stack.popped for stack in spare)]}
        if not carried or len(starts) >= len(spare) or len(dtypes) > 1:
            return {}
        were_pushed = [stack.pushed for stack in spare]
        for place, stack in enumerate(spare):  # Those that are left over share a tensor's memory.
            start = carried[min(place, len(carried) - 1)]
            _carry(stack, start)
            self._copies.setdefault(start, stack.popped)
        for node in repeated:
            self._copies.update(zip(node.outputs, self._copy(node).outputs))
        return {stack.popped: self._copies[old] for stack, old in zip(spare, were_pushed)}

    def _copy(self, node: Node) -> Node:
        if nodes.is_invariant(node):
            frame = {name: self._entry.attr(name) for name in ("frame_name", "parallel_iterations")}
            return self._anchor.add_defined(node.definition.changed(**frame), *node.inputs)
        inputs = [self._copies[given] for given in map(_without_identities, node.inputs)]
        copy = self._anchor.add_defined(node.definition, *inputs)
        copy.op, copy.tensors, copy.is_in_function = node.op, node.tensors, True
        if all(nodes.is_invariant(given.node) for given in inputs):
            copy.controls = [self._anchor]
        return copy


def _carry(stack: _Stack, tensor: Out) -> None:
    """Prepares a stack to hold this tensor, forgetting what was known of its elements' shape."""
    maker, push, pop = stack
    push.inputs = [push.inputs[0], tensor]
    push.tensors = pop.tensors = ()
    if maker.type == "EmptyTensorList":
        maker.inputs = [maker.constant(-1, maker.inputs[0].dtype), *maker.inputs[1:]]
        any_shape = pop.constant(-1)
        any_shape.node.controls = [pop.inputs[0].node]
        pop.inputs = [pop.inputs[0], any_shape]
