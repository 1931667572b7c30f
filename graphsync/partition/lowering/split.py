"""Writes what each worker runs for a program.

On the executors, a tensor that only the chief has is a zero. So the control flow and the order of
the ops are the same there.
"""

from __future__ import annotations

from typing import Collection, Sequence

from graphsync.compat import tf
from graphsync.partition import definitions
from graphsync.partition.candidates import Candidate
from graphsync.partition.layouts import ON_CHIEF, REPLICATED, Layout, Share, Split
from graphsync.partition.lowering.calls import Calls, Mode
from graphsync.partition.lowering.lowered import (
    NEW_BRANCH,
    SHARE,
    Branch,
    Call,
    Lowered,
    Purpose,
    branch_of,
    is_shared,
)
from graphsync.partition.lowering.numbers import Numbers
from graphsync.partition.lowering.operations import Operations
from graphsync.partition.lowering.products import Products
from graphsync.partition.lowering.relayouts import Relayouts
from graphsync.partition.lowering.shares import Shares
from graphsync.partition.lowering.waiting import Waiting
from graphsync.partition.lowering.writer import Who, Writer, node_of, tensor_of
from graphsync.partition.program import Compute, Feed, Program, Relayout
from graphsync.partition.rules.worker import Ref
from graphsync.partition.schedule import Schedule
from graphsync.partition.step import nodes, ordering, roles, scopes
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out, Scope, Unsplittable
from graphsync.partition.step.roles import Role


def lower(
    program: Program, schedule: Schedule, prefix: str, mode: Mode, trusted: Collection[Branch] = ()
) -> Lowered:
    """The nodes for a whole step.

    A run fails before the gate if it takes a branch that is not `trusted` now or when it is fed.
    A replay has no such guards, and notes the branches that it takes.
    """
    lowering = Lowering(program, schedule, Writer(prefix), mode, trusted)
    late = []
    for instruction in program.instructions:
        node = instruction.node if isinstance(instruction, Compute) else instruction.tensor.node
        if node in schedule.late:
            late.append(instruction)
        else:
            lowering.add(instruction)
    lowering.add_gate()
    for instruction in late:
        lowering.add(instruction)
    return lowering.finish_step()


class Lowering:
    """Turns instructions into NodeDefs, one after another."""

    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        writer: Writer,
        mode: Mode,
        trusted: Collection[Branch] = (),
        is_first: Ref | None = None,
    ) -> None:
        """If a worker takes its rows in parts, `is_first` tells whether this part is its first."""
        self._program, self._step, self._facts = program, program.step, program.facts
        self._schedule, self._writer, self._mode, self._trusted = schedule, writer, mode, trusted
        self._numbers = Numbers(writer)
        self._shares = Shares(writer, self._numbers)
        self._products = Products(writer, self._numbers)
        self._relayouts = Relayouts(writer, self._numbers, self._shares, is_first)
        self._operations = Operations(writer, self._numbers)
        self._calls = Calls(writer, mode)
        self._waiting = Waiting(writer, list(self._facts.nodes), self._predicate)
        self._tensors: dict[tuple[Out, Layout], Ref] = {}
        self._own_sizes: dict[tuple[Ref, tuple[int, ...]], Ref] = {}
        self._names: dict[Node, str] = {}
        self._inputs = {node: name for name, node in self._step.inputs.items()}
        self._feeds: list[tuple[str, str, Layout]] = []
        self._shared: list[Node] = []
        self._in_shares: dict[Node, Share] = {}
        self._on_chief: set[str] = set()
        self._zeros: set[str] = set()  # The tensors that are zeros on the executors.
        self._sent: list[tuple[str, Scope]] = []  # The results of collectives.
        self._predicates: dict[Out, Ref] = {}
        self._watched: dict[Ref, Ref] = {}
        self._guarded: list[Branch] = []
        self._may_take = writer.placeholder(tf.int32, [None], Who.CHIEF)
        self._gate = ""

    def _predicate(self, predicate: Out) -> Ref:
        return self._predicates[predicate]

    def add(self, instruction: Compute | Feed | Relayout) -> None:
        if isinstance(instruction, Compute):
            self._compute(*instruction)
        elif isinstance(instruction, Feed):
            self._feed(*instruction)
        else:
            self._relayout(instruction)

    def _feed(self, tensor: Out, layout: Layout) -> None:
        writer = self._writer
        dims = [
            size if isinstance(size, int) else None for size in self._facts.of(tensor).dims or ()
        ]
        if isinstance(layout, Split):
            dims[layout.axis] = None
        with writer.placed(()):
            fed = writer.placeholder(
                tensor.dtype, dims, Who.CHIEF if layout is ON_CHIEF else Who.ALL
            )
            if layout is ON_CHIEF:
                writer.op("Identity", 0, name=fed.name, who=Who.EXECUTORS)
                self._zeros.add(fed.name)
        self._feeds.append((self._inputs[tensor.node], fed.name, layout))
        self._tensors[tensor, layout] = fed

    def _relayout(self, instruction: Relayout) -> None:
        tensor, source, target = instruction
        node, scope = tensor.node, scopes.scope_of(tensor)
        with self._writer.placed(scope.frames, node.definition.device, node.colocation):
            given, fact = self._tensors[tensor, source], self._facts.of(tensor)
            count = len(self._writer.collectives)
            self._tensors[tensor, target] = self._relayouts.convert(
                given, fact, source, target, scope
            )
            self._sent += [(each.outputs[0], scope) for each in self._writer.collectives[count:]]

    def _compute(self, node: Node, candidate: Candidate) -> None:
        writer, name = self._writer, self._writer.prefix + node.name
        if node in self._names:  # It enters a loop in one more layout.
            name = writer.name(node.type)
        elif node.role is Role.VARIABLE and isinstance(candidate.outputs[0], Share):
            name, self._in_shares[node] = SHARE + node.name, candidate.outputs[0]
        elif (not node.inputs or node.role is not Role.PLAIN) and is_shared(node):
            name = node.name
            self._shared.append(node)
        self._names.setdefault(node, name)
        writer.frames, writer.device = ordering.frames_of_member(node), node.definition.device
        writer.colocation = node.colocation
        for output, layout in zip(node.outputs, candidate.outputs):
            tensor = Ref(tensor_of(name, output.port), node.dtypes[output.port])
            self._tensors[output, layout] = tensor
            if layout is ON_CHIEF:
                self._zeros.add(tensor.name)
        if node.type == nodes.INPUT:
            writer.act("NoOp", name=name)
        elif name.startswith(writer.prefix):
            self._build(node, candidate, name)

    def _build(self, node: Node, candidate: Candidate, name: str) -> None:
        own = self._facts.nodes[node]
        if node.type in nodes.MERGES:
            inputs = self._merged(node, candidate)
        else:
            inputs = [self._tensors[pair] for pair in zip(node.inputs, candidate.inputs)]
        after = self._after(node)
        for place, entries in candidate.sized_inputs:
            inputs[place] = self._to_own(node, candidate, inputs[place], place, entries)
        is_cond = node.type in nodes.SWITCHES and not nodes.is_loop_switch(node)
        if is_cond or node.type == "LoopCond":
            predicate = scopes.predicate_of(node)
            if predicate not in self._predicates or node.type == "LoopCond":
                self._predicates[predicate] = self._tensors.get((predicate, REPLICATED), inputs[-1])
            inputs[-1] = self._watch(node, inputs[-1])
        if candidate.has_share and node.type == "MatMul":
            self._products.build(node, own, candidate, name, inputs, after)
        elif candidate.has_share:
            self._shares.build(node, own, candidate, name, inputs, after)
        elif node.role is Role.PLAIN or node.role is Role.CONTAINER:
            self._operations.build(node, own, candidate, name, inputs, after)
        elif node.role is Role.WRITE:
            self._writer.in_turns.update(node.scope.frames)
            self._operations.build(node, own, candidate, name, inputs, after)
        elif node.role is not Role.DRAW or candidate.outputs[0] is ON_CHIEF:
            self._build_on_chief(node, name, inputs, after)
        else:
            self._draw(node, candidate, name, inputs, after)
        if node.type in nodes.MERGES and len(inputs) < len(node.inputs):
            self._renumber_branches(node, candidate.outputs[1])
        for port, entries in candidate.sized_outputs:
            self._to_whole(node, candidate, port, entries)

    def _merged(self, node: Node, candidate: Candidate) -> list[Ref]:
        """The inputs of a Merge, without the branches that are never taken."""
        prefix, found = self._writer.prefix, []
        for given, layout in zip(node.inputs, candidate.inputs):
            if self._facts.is_taken(given):
                is_next = given.node.type in nodes.NEXTS
                found.append(
                    Ref(prefix + given.node.name, given.dtype)
                    if is_next
                    else self._tensors[given, layout]
                )
        return found

    def _renumber_branches(self, node: Node, layout: Layout) -> None:
        """Makes a Merge's second output count the inputs that were left out too."""
        index = Out(node, 1)
        if self._step.readers.get(index) or index in self._program.fetches:
            places = [p for p, given in enumerate(node.inputs) if self._facts.is_taken(given)]
            place = self._writer.op("GatherV2", places, self._tensors[index, layout], 0)
            self._tensors[index, layout] = place

    def _after(self, node: Node) -> list[str]:
        if not (node.controls or node in self._step.after or node in self._schedule.gated):
            return []
        found = [self._names[each] for each in node.controls if each in self._names]
        for each in self._step.after.get(node, ()):
            if each in self._names:
                found += self._waiting.for_node(self._names[each], each.scope, node.scope)
        if node in self._schedule.gated:
            found.append(self._gate)
        return list(dict.fromkeys(found))

    # Vectors of sizes.

    def _length_of_sizes(self, node: Node, tensor: Out) -> int:
        """The entries in a vector of sizes. A container's op may be given a scalar -1 for one."""
        if node.role is Role.CONTAINER:
            return self._facts.ranks[self._step.handles.container_of(node)]
        return len(self._facts.of(tensor).value or ())

    def _to_own(
        self, node: Node, candidate: Candidate, vector: Ref, place: int, entries: tuple[int, ...]
    ) -> Ref:
        assert candidate.cut is not None
        if (vector, entries) not in self._own_sizes:
            length = self._length_of_sizes(node, node.inputs[place])
            own = self._numbers.to_own(vector, entries, length, candidate.cut.factor)
            self._own_sizes[vector, entries] = own
        return self._own_sizes[vector, entries]

    def _to_whole(
        self, node: Node, candidate: Candidate, port: int, entries: tuple[int, ...]
    ) -> None:
        output, split = node.outputs[port], candidate.cut or candidate.inputs[port]
        own, length = self._tensors[output, REPLICATED], self._length_of_sizes(node, output)
        whole = self._numbers.to_whole(own, entries, length, split.factor)  # type: ignore[union-attr]
        self._tensors[output, REPLICATED], self._own_sizes[whole, entries] = whole, own

    # Branches.

    def _watch(self, node: Node, flag: Ref) -> Ref:
        """The predicate, once the chief has made sure that its way is known, or has noted it."""
        predicate = scopes.predicate_of(node)
        branches = [branch_of(predicate, way) for way in (0, 1)]
        if predicate not in self._schedule.watched:
            return flag
        if self._mode is Mode.RUN and all(branch in self._trusted for branch in branches):
            return flag
        if flag not in self._watched:
            with self._writer.placed(node.scope.frames):
                self._watched[flag] = self._guard(flag, branches)
        return self._watched[flag]

    def _guard(self, flag: Ref, branches: Sequence[Branch]) -> Ref:
        writer = self._writer
        if self._mode is Mode.REPLAY:
            check = self._calls.add(Call(Purpose.BRANCH, name=branches[0][0]), [flag])
            result = writer.op("Identity", flag, who=Who.CHIEF, after=[check])
        else:
            ways = writer.outputs("Switch", flag, flag, who=Who.CHIEF)
            for way, branch in enumerate(branches):
                if branch not in self._trusted:
                    taken = writer.op("Identity", ways[way], who=Who.CHIEF)
                    message = writer.constant(NEW_BRANCH, tf.string)
                    holds = self._is_trusted(branch)
                    check = writer.act("Assert", holds, message, who=Who.CHIEF, after=[taken.name])
                    ways[way] = writer.op("Identity", taken, who=Who.CHIEF, after=[check])
            result = writer.op("Merge", *ways, who=Who.CHIEF)
        return writer.op("Identity", flag, name=result.name, who=Who.EXECUTORS)

    def _is_trusted(self, branch: Branch) -> Ref:
        writer = self._writer

        def make() -> Ref:
            place = len(self._guarded)
            self._guarded.append(branch)
            entry = writer.op("Slice", self._may_take, [place], [1], who=Who.CHIEF)
            result = writer.op(
                "Equal", writer.op("Reshape", entry, [], who=Who.CHIEF), 1, who=Who.CHIEF
            )
            return writer.op(
                "Identity", writer.constant(True, tf.bool), name=result.name, who=Who.EXECUTORS
            )

        return writer.outside(branch, make)

    # State.

    def _draw(
        self, node: Node, candidate: Candidate, name: str, inputs: list[Ref], after: Sequence[str]
    ) -> None:
        own, writer = self._facts.nodes[node], self._writer
        if roles.is_seeded(node) or self._mode is Mode.KEEP:
            self._operations.draw_own_rows(node, own, candidate.cut, name, inputs[0], after)
        elif self._mode is Mode.RUN:
            self._operations.build(node, own, candidate, name, inputs, after)
        else:  # Each worker takes its part of what the whole step has drawn.
            drawn, results = writer.name(node.type), []
            self._build_on_chief(node, drawn, inputs, after)
            for port, (fact, layout) in enumerate(zip(own.outputs, candidate.outputs)):
                result = self._relayouts.broadcast(Ref(tensor_of(drawn, port), node.dtypes[port]))
                results.append(self._relayouts.convert(result, fact, REPLICATED, layout, None))
            writer.act("IdentityN", *results, name=name)

    def _build_on_chief(
        self, node: Node, name: str, inputs: list[Ref], after: Sequence[str]
    ) -> None:
        writer, calls = self._writer, self._calls
        self._on_chief.add(name)
        if node in self._schedule.final:
            waits = [*after, *calls.anchors(node, inputs, Who.CHIEF)]
            calls.build(node, name, inputs, [calls.add(Call(Purpose.COMMIT), after=waits)])
        else:
            calls.build(node, name, inputs, after)
        zeros = [Ref(each.name, tf.int32) if each.name in self._zeros else each for each in inputs]
        if node.type in nodes.FLOW:
            attrs = {"T": tf.int32}
            if node.type in nodes.ENTERS:
                attrs.update(
                    {a: node.attr(a) for a in ("frame_name", "is_constant", "parallel_iterations")}
                )
            plain = definitions.define(
                node.type.replace("Ref", ""), tuple(z.dtype for z in zeros), **attrs
            )
            writer.write(
                plain, name, [z.name for z in zeros] + ["^" + each for each in after], Who.EXECUTORS
            )
            return
        with writer.placed(writer.frames):
            waits = [*after, *calls.anchors(node, zeros, Who.EXECUTORS)]
            zero = writer.op("Identity", 0, who=Who.EXECUTORS, after=waits)
            writer.act(
                "IdentityN", *[zero] * max(1, len(node.dtypes)), name=name, who=Who.EXECUTORS
            )

    def _waits(self, awaited: Sequence[tuple[str, Scope]]) -> list[str]:
        found = [
            n for name, scope in awaited for n in self._waiting.for_node(name, scope, TOP_LEVEL)
        ]
        return list(dict.fromkeys(map(node_of, found)))

    def add_gate(self) -> None:
        """Adds the node that the writes wait for. Until it has run, the step can be given up."""
        writer, schedule = self._writer, self._schedule
        writer.frames, writer.device, writer.colocation = (), "", ()
        if schedule.unconfirmed:
            waits = self._waits([(self._names[node], node.scope) for node in schedule.unconfirmed])
            (done,) = writer.collective("sum", [writer.op("Identity", 0, after=waits)])
            self._sent.append((done.name, TOP_LEVEL))
        if schedule.gated:
            waits = self._waits(self._sent + [(self._names[n], n.scope) for n in schedule.awaited])
            self._gate = self._calls.add(Call(Purpose.COMMIT), after=waits)
            writer.act("NoOp", name=self._gate, who=Who.EXECUTORS, after=waits)

    def finish_step(self) -> Lowered:
        if self._guarded and self._schedule.final:
            node = next(iter(self._schedule.final))
            raise Unsplittable(
                f"{node.type} runs before a branch is known, and cannot be undone", node
            )
        # An executor fetches nothing, and must still make the writes that a fetch waits for.
        writes = [node for node in self._names if node.role is Role.WRITE]
        ends = [
            node for node in dict.fromkeys([*self._step.targets, *writes]) if node in self._names
        ]
        fetches = [self._tensors[fetch, ON_CHIEF].name for fetch in self._program.fetches]
        return self.finish(fetches, [self._names[node] for node in ends])

    def finish(self, fetches: Sequence[str], targets: Sequence[str]) -> Lowered:
        writer = self._writer
        writer.finish()
        return Lowered(
            writer.prefix,
            writer.graphs,
            self._feeds,
            fetches,
            # Grappler must not find a collective unneeded on some workers only.
            [*targets, *(collective.outputs[0] for collective in writer.collectives)],
            self._calls.found,
            list(dict.fromkeys(self._shared)),
            self._on_chief,
            writer.collectives,
            (self._numbers.placeholder.name, self._numbers.fed),
            (self._may_take.name, self._guarded) if self._guarded else None,
            self._operations.streams,
            self._in_shares,
        )
