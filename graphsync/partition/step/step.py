"""What TensorFlow would run for one set of fetches and feeds."""

from __future__ import annotations

import enum
import types
from typing import Mapping, NamedTuple, Sequence

from graphsync.compat import Graph, Operation, Tensor, tf
from graphsync.partition.definitions import Definition, is_fetchable
from graphsync.partition.step import (
    accesses,
    branches,
    functions,
    inputs,
    nodes,
    ordering,
    rewrites,
    roles,
    scopes,
    stacks,
)
from graphsync.partition.step.handles import Handles
from graphsync.partition.step.nodes import Node, Out, Unsplittable
from graphsync.partition.step.roles import Role


class Request(NamedTuple):
    """The arguments of a `Session.run`."""

    graph: Graph
    fetches: Sequence[Tensor]
    targets: Sequence[Operation]
    fed: Sequence[Tensor]
    flags: Mapping[str, bool]  # The values of the fed booleans, by name.


class Step(NamedTuple):
    """The nodes of a run, with functions inlined, and without the part that takes its input."""

    request: Request
    order: tuple[Node, ...]  # Each after its sources, but for a loop's next turn.
    inputs: Mapping[str, Node]  # By the name of the script's tensor, which is fed or `taken`.
    fetches: tuple[Out, ...]
    targets: tuple[Node, ...]
    after: Mapping[Node, tuple[Node, ...]]  # The order among the uses of each variable.
    readers: Mapping[Out, Sequence[tuple[Node, int]]]  # Each with the place of that input.
    handles: Handles
    # The chief first fetches and runs these in the script's graph. With the tensors fed, that
    # graph runs the step and takes no further batch.
    taken: tuple[str, ...]
    input_targets: tuple[str, ...]
    has_functions: bool
    # Random ops whose kernels the script's graph does not name.
    seeded_in_functions: tuple[Node, ...]

    def written_by(self, node: Node) -> list[Node]:
        return accesses.written_by(node, self.handles)

    @property
    def variables(self) -> list[Node]:
        return list(self.handles.variables.values())


class Form(enum.Enum):
    """How far a step is rewritten."""

    LITERAL = "not at all: it even keeps the conds that are decided"
    WHOLE = "as for splitting, but fused ops stay as they are"
    SPLIT = "so that as many ops as possible can be split"


def read(request: Request, form: Form = Form.SPLIT, recomputes_in_loops: bool = False) -> Step:
    """Makes the step. For `recomputes_in_loops`, see stacks.py."""
    is_literal = form is Form.LITERAL
    if not all(is_fetchable(t.dtype.base_dtype) for t in [*request.fed, *request.fetches]):
        raise Unsplittable("it is given a handle, or asks for one")
    draft = _Draft(request)
    draft.prune()
    moved = inputs.find(draft.order)
    taken = inputs.cut([*request.fetches, *request.targets], request.fed, moved) if moved else []
    input_targets = [n.name for n in moved if not n.scope.frames and roles.shows_when_run(n)]
    if is_literal:
        fed = [*request.fed, *map(request.graph.get_tensor_by_name, taken)]
        targets = [op for op in request.targets if op.name not in input_targets]
        draft = _Draft(request._replace(fed=fed, targets=targets))
    elif moved:
        draft.cut_off(moved)
        taken = sorted({*taken, *draft.inputs} - {tensor.name for tensor in request.fed})
    has_functions = any(node.type in functions.INLINERS for node in draft.order)
    if has_functions:
        functions.inline(draft.order)
        draft.reorder()
    if not is_literal:
        if has_functions:
            draft.prune()
        if recomputes_in_loops and stacks.recompute(draft.order):
            draft.reorder()
        if rewrites.rewrite(draft.order, takes_apart=form is Form.SPLIT):
            draft.reorder()
    return draft.finish(tuple(taken), tuple(sorted(input_targets)), has_functions)


class _Draft:
    """A step that is being made."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.inputs: dict[str, Node] = {}
        reader = nodes.Reader(request.graph, {t.name: self._input(t) for t in request.fed})
        self._fetches = [reader.tensor(tensor.name) for tensor in request.fetches]
        self._targets = [reader.op(op.name) for op in request.targets]
        reader.finish()
        self.reorder()

    def _input(self, tensor: Tensor) -> Out:
        if tensor.name not in self.inputs:
            definition = Definition(tf.NodeDef(op=nodes.INPUT), [tensor.dtype.base_dtype], None)
            node = Node(f"graphsync_input_{len(self.inputs)}", definition, tensor.op, 0)
            node.tensors, self.inputs[tensor.name] = [tensor], node
        return Out(self.inputs[tensor.name])

    def _ends(self) -> list[Node]:
        self._fetches = list(map(nodes.current, self._fetches))
        return [fetch.node for fetch in self._fetches] + self._targets

    def reorder(self) -> None:
        self.order = ordering.ordered(self._ends())

    def prune(self) -> None:
        if any(node.type in nodes.SWITCHES for node in self.order):
            flags = {self.inputs[name]: flag for name, flag in self._request.flags.items()}
            self._targets += branches.prune(self.order, self._ends(), flags)
            self.reorder()

    def cut_off(self, moved: set[Node]) -> None:
        """What the other nodes read of these becomes an input."""

        def outside(given: Out) -> Out:
            return self._input(inputs.tensor_of(given)) if given.node in moved else given

        for node in self.order:
            if node not in moved and not moved.isdisjoint(nodes.sources(node)):
                node.inputs = list(map(outside, node.inputs))
                node.controls = [control for control in node.controls if control not in moved]
        self._fetches = list(map(outside, self._fetches))
        self._targets = [node for node in self._targets if node not in moved]
        self.reorder()
        inputs.refuse_shared_resources(moved, self.order)

    def finish(self, taken: tuple[str, ...], targets: tuple[str, ...], has_functions: bool) -> Step:
        scopes.assign(self.order)
        handles = roles.assign(self.order)
        writes = {node for node in self.order if node.role is Role.WRITE}
        order = ordering.with_writes_last(self.order, writes)
        readers: dict[Out, list[tuple[Node, int]]] = {}
        for node in order:
            nodes.freeze(node)
            for place, given in enumerate(node.inputs):
                readers.setdefault(given, []).append((node, place))
        needed = {name: node for name, node in self.inputs.items() if node.role is not None}
        return Step(
            self._request,
            tuple(order),
            types.MappingProxyType(needed),
            tuple(self._fetches),
            tuple(dict.fromkeys(self._targets)),
            types.MappingProxyType(accesses.order_of(order, handles)),
            types.MappingProxyType(readers),
            handles,
            taken,
            targets,
            has_functions,
            tuple(node for node in order if node.is_in_function and roles.is_seeded(node)),
        )
