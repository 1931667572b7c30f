"""What one kind of run computes, cut into its input, which comes first, and the rest."""

from __future__ import annotations

from typing import Mapping, Sequence

from graphsync.compat import Operation, Tensor
from graphsync.partition import branches, functions, nodes, rewrites, roles
from graphsync.partition.nodes import INPUT, Node, Out, Unsplittable

_ONLY_READ = ("LookupTableFind", "LookupTableSize")


class Step:
    """The chief runs the input as the script has built it: iterators, queues, parsing.

    It then knows the shapes before any other worker is asked, and they never hear of the end of
    the data.
    """

    def __init__(
        self,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
        fed: Sequence[Tensor],
        flags: Mapping[str, bool],
    ) -> None:
        """`flags` has the values of the fed booleans, by name."""
        self.inputs: dict[str, Node] = {}  # By the name of the script's tensor.
        self.fed = [tensor.name for tensor in fed]
        self._copies: dict[Operation, Node] = {}
        self.fetches: list[Out] = []
        self._read(fetches, targets, fed)
        self._prune(flags)
        self._cut_off_input()
        if any(node.type in functions.INLINERS for node in self._nodes()):
            functions.inline(self._nodes())
            self._prune(flags)
        rewrites.rewrite(self._nodes())
        self.fetches = list(map(nodes.current, self.fetches))
        self.order = nodes.ordered(self._nodes())
        nodes.find_contexts(self.order)
        self.handles = roles.assign(self.order)
        self.order = _with_writes_last(self.order)
        needed = set(self.order)
        self.inputs = {name: node for name, node in self.inputs.items() if node in needed}

    def _ends(self) -> list[Node]:
        return [nodes.current(fetch).node for fetch in self.fetches] + self.targets

    def _nodes(self) -> list[Node]:
        return nodes.ancestors(self._ends())

    def _input(self, tensor: Tensor) -> Out:
        if tensor.name not in self.inputs:
            name = f"input_{len(self.inputs)}"
            node = self.inputs[tensor.name] = Node(
                name, INPUT, [], [tensor.dtype.base_dtype], tensor.op
            )
            node.shapes = [None if tensor.shape.ndims is None else tensor.shape.as_list()]
        return Out(self.inputs[tensor.name])

    def _read(
        self, fetches: Sequence[Tensor], targets: Sequence[Operation], fed: Sequence[Tensor]
    ) -> None:
        given = {(tensor.op, tensor.value_index): self._input(tensor) for tensor in fed}
        copies, waiting = self._copies, []

        def copy(op: Operation) -> Node:
            if (op, 0) in given and op.type.startswith("Placeholder"):
                return given[op, 0].node
            if op not in copies:
                copies[op] = nodes.copy_op(op)
                copies[op].tensors = op.outputs
                waiting.append(op)
            return copies[op]

        def find(tensor: Tensor) -> Out:
            op, port = tensor.op, tensor.value_index
            return given.get((op, port)) or Out(copy(op), port)

        self.fetches, self.targets = list(map(find, fetches)), list(map(copy, targets))
        while waiting:
            op = waiting.pop()
            copies[op].inputs = list(map(find, op.inputs))
            copies[op].controls = list(map(copy, op.control_inputs))
        nodes.number_as_built(copies)

    def _prune(self, flags: Mapping[str, bool]) -> None:
        if any(node.type in nodes.SWITCHES for node in self._nodes()):
            branches.prune(self._ends(), {self.inputs[name]: flags[name] for name in flags})

    def _cut_off_input(self) -> None:
        order = nodes.ordered(self._nodes())
        nodes.find_contexts(order)
        late: set[Node] = set()
        for _ in range(2 if any(node.type in nodes.NEXTS for node in order) else 1):
            for node in order:  # The second time covers what comes round a loop.
                if node.type in roles.VARIABLES or late.intersection(nodes.sources(node)):
                    late.add(node)
        roots = [n for n in order if n not in late and not n.context and roles.is_input(n)]
        early, moved = set(nodes.ancestors(roots)), set(roots)
        for node in filter(early.__contains__, order):  # The others can be computed again.
            if roles.has_effect(node) or moved.intersection(nodes.sources(node)):
                moved.add(node)
        moved -= {node for node in moved if roles.is_handle(node)}

        def outside(given: Out) -> Out:
            if given.node not in moved:
                return given
            if given.context or not roles.is_fetchable(given.dtype):
                raise Unsplittable("its input is part of a cond, a loop or a function", given.node)
            return self._input(given.node.tensors[given.port])

        for node in order:
            if node not in moved:
                node.inputs = list(map(outside, node.inputs))
                for control in moved.intersection(node.controls):
                    if roles.is_input(control):
                        raise Unsplittable("it waits for an op of its input", control)
                node.controls = [control for control in node.controls if control not in moved]
        self.fetches = [outside(nodes.current(fetch)) for fetch in self.fetches]
        self.targets = [node for node in self.targets if node not in moved]
        self.input_targets = [node.name for node in roots if node in moved]
        # With these fed, the script's own graph runs the step, and takes no further batch.
        self.drawn = sorted(
            {
                *set(self.inputs) - set(self.fed),
                *(
                    tensor.name
                    for node in moved
                    if roles.has_effect(node) and not node.context
                    for tensor in node.tensors
                    if roles.is_fetchable(tensor.dtype)
                ),
            }
        )
        _refuse_shared_resources(moved, self._nodes())


def _refuse_shared_resources(early: set[Node], rest: Sequence[Node]) -> None:
    """The input would wait for ever for a queue that the same run fills."""

    def handles(node: Node) -> list[Node]:
        found = [given.node for given in node.inputs if roles.is_handle(given.node)]
        return [] if node.type.startswith(_ONLY_READ) else found

    used = {handle for node in early for handle in handles(node)}
    for node in rest:
        if used.intersection(handles(node)):
            raise Unsplittable("it uses a queue or an iterator of its own input", node)


def _with_writes_last(order: Sequence[Node]) -> list[Node]:
    """And with each loop's Exits after all of its nodes, so that one pass can follow them."""
    ends: dict[str, Node] = {}
    edges = []
    for node in order:
        frames = node.inputs[0].node.frames if node.type in nodes.EXITS else node.frames
        if frames and frames[-1] not in ends:
            ends[frames[-1]] = Node("", "NoOp", [], [], None)
        if node.type in nodes.EXITS:
            edges.append((ends[frames[-1]], node))
        if node.frames:
            edges.append((node, ends[node.frames[-1]]))
    result = nodes.ordered([*order, *ends.values()], lambda n: n.role == roles.WRITE, edges)
    return [node for node in result if node.name]
