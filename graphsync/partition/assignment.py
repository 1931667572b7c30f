"""Chooses one candidate for each op of a step.

Layouts spread forward from the inputs, and each op takes its cheapest candidate. Work that only
split ops use, such as a mask, is then split from its start.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, Dict, NamedTuple, Optional, Sequence

from graphsync.partition import candidates, cost, joins, layouts, sizes
from graphsync.partition.candidates import Candidate
from graphsync.partition.inference import containers
from graphsync.partition.inference.facts import Facts, NodeFacts
from graphsync.partition.joins import Join
from graphsync.partition.layouts import ON_CHIEF, REPLICATED, SUM, Layout, Partial, Split
from graphsync.partition.rules.op import Fact
from graphsync.partition.step import nodes, roles
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.roles import READ_THE_SHAPE, Role
from graphsync.partition.step.step import Step

Assignment = Dict[Node, Candidate]
# It gets a node that may be split, its facts and its inputs' layouts, and may overrule the cost.
Override = Callable[[Node, NodeFacts, Sequence[Layout]], Optional[Candidate]]


class Limits(NamedTuple):
    """What may be split."""

    skipping: Collection[Node] = ()  # The draws that can begin anywhere in their stream.
    repeats_draws: bool = False  # Even a draw with no seed must give the same numbers again.
    whole_loops: Collection[str] = ()  # The frames of the outermost loops that are not split.
    is_whole: bool = False  # Nothing is split.
    override: Override | None = None


def assign(step: Step, facts: Facts, limits: Limits) -> Assignment:
    assigner = _Assigner(step, facts, limits)
    assigner.settle()
    if assigner.split_at_sources():
        assigner.settle()
    return assigner.chosen


class _Assigner:
    def __init__(self, step: Step, facts: Facts, limits: Limits) -> None:
        self.chosen: Assignment = {}
        self._step, self._facts, self._limits = step, facts, limits
        self._fetched = set(step.fetches)
        self._rows = facts.assumptions.rows
        self._axes = {step.inputs[name]: axis for name, axis in facts.assumptions.axes.items()}
        self._joins: dict[Out, Join] = {}  # By container.
        self._loops: dict[Node, Join] = {}  # By a loop variable's Enter, Merge and NextIteration.
        for node in step.order:
            if nodes.is_loop_merge(node):
                members = [node, *(given.node for given in node.inputs)]
                self._loops.update(dict.fromkeys(members, Join(takes_sums=True)))
        self._wanted: dict[Node, Split] = {}  # What the readers want of a node's first output.
        self._cheapest: dict[Any, Candidate] = {}

    def settle(self) -> None:
        """Passes over the step until no loop variable or container has changed its layout."""
        has_changed = True
        while has_changed:
            self._of_batch: set[Node] = set()  # Computed from rows, and not summed over them.
            self._used: dict[Join, Any] = {}  # The state that each had when first relied on.
            for node, own in self._facts.nodes.items():
                self.chosen[node] = self._visit(node, own)
            has_changed = any(join.state != state for join, state in self._used.items())

    def _layout(self, tensor: Out) -> Layout:
        return self.chosen[tensor.node].outputs[tensor.port]

    def _visit(self, node: Node, own: NodeFacts) -> Candidate:
        if node.type in nodes.MERGES:
            if any(given.node in self._of_batch for given in node.inputs):
                self._of_batch.add(node)
            return self._merge(node)
        chosen, of_batch = self.chosen, self._of_batch
        present = tuple([chosen[given.node].outputs[given.port] for given in node.inputs])
        if node.role is not Role.PLAIN or node.type == nodes.INPUT:
            if node.role not in (Role.VARIABLE, Role.WRITE) and not roles.is_handle(node):
                of_batch.add(node)
            return self._visit_special(node, own, present)
        if node.type not in READ_THE_SHAPE:
            for given, layout, fact in zip(node.inputs, present, own.inputs):
                if given.node in of_batch and (type(layout) is not Partial or self._has_rows(fact)):
                    of_batch.add(node)
                    break
        if node.type in nodes.FLOW:
            return self._flow(node, own, present)
        return self._choose(node, own, present)

    def _has_rows(self, fact: Fact) -> bool:
        return sizes.is_multiple(fact.dims[0], self._rows) if fact.dims else False

    def _visit_special(self, node: Node, own: NodeFacts, present: Sequence[Layout]) -> Candidate:
        if node.type == nodes.INPUT:
            if node in self._axes:
                return Candidate((), [Split(self._axes[node], 1, self._rows, 1)])
            return candidates.whole(own, REPLICATED if node.role is Role.PLAIN else ON_CHIEF)
        if node.role is Role.CONTAINER:
            return self._container(node, own, present)
        if node.role in (Role.VARIABLE, Role.WRITE):
            return candidates.whole(own)
        if node.role is Role.DRAW and self._may_split(node):
            candidate = self._choose(node, own, present)
            if candidate.cut is not None and self._may_draw(node, own, candidate):
                return candidate
            is_given = sizes.is_given(sizes.product(own.outputs[0].dims or ()))
            if self._limits.repeats_draws and is_given:
                return candidates.whole(own)
        return self._on_chief(node, own)

    def _stays_whole(self, node: Node) -> bool:
        frames = node.scope.frames
        return self._limits.is_whole or (bool(frames) and frames[0] in self._limits.whole_loops)

    def _follows_a_stream(self, draw: Node) -> bool:
        return self._limits.repeats_draws or roles.is_seeded(draw)

    def _on_chief(self, node: Node, own: NodeFacts) -> Candidate:
        inputs = [ON_CHIEF] * len(node.inputs)
        if node.type in nodes.SWITCHES:  # The others take the same way, with zeros.
            inputs[1] = REPLICATED
        return Candidate(inputs, [ON_CHIEF] * len(node.dtypes))

    def _may_split(self, node: Node) -> bool:
        if node.role is Role.DRAW:
            return node in self._limits.skipping or not self._follows_a_stream(node)
        return node.role is Role.PLAIN

    def _may_draw(self, node: Node, own: NodeFacts, candidate: Candidate) -> bool:
        """Whether a worker's part of a draw is one unbroken run of the stream's blocks of four."""
        if not self._follows_a_stream(node):
            return True
        layout, dims = candidate.outputs[0], own.outputs[0].dims
        assert isinstance(layout, Split) and dims is not None
        each = sizes.divide(sizes.product(dims), layout.factor)
        is_first = layout.outer == 1 and sizes.product(dims[: layout.axis]) == 1
        return is_first and each is not None and sizes.is_given(each) and sizes.is_multiple(each, 4)

    # Ops with a rule.

    def _choose(self, node: Node, own: NodeFacts, present: Sequence[Layout]) -> Candidate:
        if node.type in READ_THE_SHAPE:
            return self._shape_reader(node, present)
        if own.factors is None or self._stays_whole(node):
            return candidates.whole(own)
        if self._limits.override is not None:
            candidate = self._limits.override(node, own, present)
            if candidate is not None:
                return candidate
        wanted = self._wanted.get(node)
        if wanted is None and own.factors.operations and node.inputs[0].node in self._of_batch:
            wanted = Split(0, 1, self._rows, None)  # Its data may be noise, or have been gathered.
        may_pass_sums = SUM in present and self._may_pass_sums(node, own, present)
        key = own, present, wanted, may_pass_sums
        if key not in self._cheapest:
            self._cheapest[key] = self._compare(node, *key)
        return self._cheapest[key]

    def _compare(
        self,
        node: Node,
        own: NodeFacts,
        present: Sequence[Layout],
        wanted: Split | None,
        may_pass_sums: bool,
    ) -> Candidate:
        assert own.factors is not None
        found = candidates.from_inputs(own, present)
        if not found and may_pass_sums:
            return candidates.of_sums(own)
        if not found and wanted is not None:
            return candidates.giving(own, wanted, present) or candidates.whole(own)
        if not (found and own.factors.operations):  # A product is never repeated to save bytes.
            found.append(candidates.whole(own))
        if len(found) == 1:
            return found[0]
        return min(found, key=lambda each: cost.of_candidate(node, own, each, present))

    def _may_pass_sums(self, node: Node, own: NodeFacts, present: Sequence[Layout]) -> bool:
        """Whether a linear op may work on partial sums: not if more would then be reduced."""
        assert own.factors is not None
        terms = range(own.factors.linear)
        partial = [place for place in terms if present[place] == SUM]
        if not partial or any(isinstance(present[place], Split) for place in terms):
            return False
        if node.scope.frames:
            return True
        if len(terms) > 1:
            if len(partial) == 1 or any(own.inputs[p].dims != own.outputs[0].dims for p in partial):
                return False
        tensors = [node.inputs[place] for place in partial]
        return all(t not in self._fetched and len(self._value_readers(t)) == 1 for t in tensors)

    def _value_readers(self, tensor: Out) -> list[tuple[Node, int]]:
        return [
            (node, place)
            for node, place in self._step.readers.get(tensor, ())
            if node.type not in READ_THE_SHAPE and node in self._facts.nodes
        ]

    def _shape_reader(self, node: Node, present: Sequence[Layout]) -> Candidate:
        """The candidate in which a worker reads the shape of its own part, and scales that."""
        inputs, sized = [], []
        for port, layout in enumerate(present):
            is_known = layout not in (ON_CHIEF, layouts.JOIN, layouts.PRIVATE)
            inputs.append(layout if is_known else REPLICATED)
            if isinstance(layout, Split) and node.type != "Rank":
                sized.append((port, () if node.type == "Size" else (layout.axis,)))
        return Candidate(inputs, [REPLICATED] * len(node.dtypes), sized_outputs=sized)

    # Control flow and containers.

    def _rely_on(self, join: Join) -> Layout:
        self._used.setdefault(join, join.state)
        return join.layout

    def _flow(self, node: Node, own: NodeFacts, present: Sequence[Layout]) -> Candidate:
        layout, loop = present[0], self._loops.get(node)
        if self._stays_whole(node):
            layout = REPLICATED
        if loop is not None:
            # A sum that enters is reduced before, with others. One that comes round accumulates.
            if node.type in nodes.ENTERS and layout == SUM and loop.layout != SUM:
                layout = REPLICATED
            return Candidate([loop.offer(layout, own.inputs[0].dims)], [self._rely_on(loop)])
        is_inside = node.scope.frames and node.type not in nodes.ENTERS
        if not isinstance(layout, Split):
            keeps_sum = layout == SUM and (is_inside or node.type in nodes.EXITS)
            layout = SUM if keeps_sum else REPLICATED
        return Candidate([layout, REPLICATED][: len(node.inputs)], [layout] * len(node.dtypes))

    def _merge(self, node: Node) -> Candidate:
        if node.role is not Role.PLAIN:
            return Candidate([ON_CHIEF] * len(node.inputs), [ON_CHIEF, REPLICATED])
        if node in self._loops:
            layout = self._rely_on(self._loops[node])
            return Candidate([layout] * len(node.inputs), [layout, REPLICATED])
        join, before, inputs = Join(takes_sums=True), None, []
        while join.state != before:
            before = join.state
            inputs = [
                join.offer(self._layout(given), self._facts.of(given).dims)
                if self._facts.is_taken(given)
                else REPLICATED
                for given in node.inputs
            ]
        if isinstance(join.layout, Split) and self._facts.of(Out(node)).dims is None:
            return Candidate([REPLICATED] * len(node.inputs), [REPLICATED] * 2)
        return Candidate(inputs, [join.layout, REPLICATED])

    def _container(self, node: Node, own: NodeFacts, present: Sequence[Layout]) -> Candidate:
        """The candidate for an op on a container, all of whose elements have the same layout."""
        container, ports = self._step.handles.container_of(node), containers.ports_of(node)
        join = self._joins.setdefault(container, Join(takes_sums=False))
        inputs: list[Layout] = [REPLICATED] * len(node.inputs)
        outputs: list[Layout] = [REPLICATED] * len(node.dtypes)
        if ports is None or container not in self._facts.ranks or self._stays_whole(node):
            join.replicate()
            return Candidate(inputs, outputs)
        shift = 1 if ports.is_stacked else 0
        if ports.written is not None:
            dims = own.inputs[ports.written].dims
            layout = join.offer(
                joins.shifted(present[ports.written], -shift), dims and dims[shift:]
            )
            inputs[ports.written] = joins.shifted(layout, shift)
        if ports.read is not None:
            outputs[ports.read] = joins.shifted(join.layout, shift)
        element = self._rely_on(join)
        if not isinstance(element, Split):
            return Candidate(inputs, outputs)
        cut = candidates.Cut(element.axis, element.outer, element.factor, element.inner)
        entries = (element.axis,)
        sized_inputs = [] if ports.shape is None else [(ports.shape, entries)]
        sized_outputs = [(0, entries)] if node.type == "TensorListElementShape" else []
        return Candidate(inputs, outputs, cut, sized_inputs, sized_outputs)

    # Backward.

    def split_at_sources(self) -> bool:
        """Finds replicated work whose readers all want it split. Returns whether there is any."""
        asked: dict[Node, Sequence[Layout]] = {}
        for node in reversed(list(self._facts.nodes)):
            if len(node.dtypes) != 1 or self.chosen[node].outputs[0] not in (REPLICATED, ON_CHIEF):
                continue
            wanted = self._wanted_of(node, asked)
            if wanted is None:
                continue
            own = self._facts.nodes[node]
            if nodes.is_invariant(node):
                asked[node] = [wanted]
            elif own.factors is not None and self._may_split(node):
                present = list(map(self._layout, node.inputs))
                candidate = candidates.giving(own, wanted, present)
                if candidate is not None and not any(isinstance(each, Split) for each in present):
                    self._wanted[node], asked[node] = wanted, candidate.inputs
        return bool(self._wanted)

    def _wanted_of(self, node: Node, asked: dict[Node, Sequence[Layout]]) -> Split | None:
        wanted = None
        for reader, place in self._step.readers.get(node.outputs[0], ()):
            if reader.type in READ_THE_SHAPE or reader not in self.chosen:
                continue
            if reader.type in containers.PUSHES:  # Its container will follow.
                continue
            layout = (asked.get(reader) or self.chosen[reader].inputs)[place]
            if not isinstance(layout, Split) or wanted not in (None, layout):
                return None
            wanted = layout
        return None if node.outputs[0] in self._fetched else wanted
