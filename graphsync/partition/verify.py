"""Checks a program against its step. It knows control flow and state, and no rule."""

from __future__ import annotations

import collections
from typing import Collection

from graphsync.partition import joins, layouts, sizes
from graphsync.partition.candidates import Candidate
from graphsync.partition.inference import containers
from graphsync.partition.layouts import ON_CHIEF, REPLICATED, SUM, Layout, Partial, Share, Split
from graphsync.partition.program import Compute, Feed, Program, Relayout
from graphsync.partition.schedule import Schedule
from graphsync.partition.step import accesses, nodes, roles
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.roles import Role


class PlannerError(Exception):
    """The planner has made a program that is wrong. That is a bug, and never a reason."""


def _require(holds: object, node: Node, what: str) -> None:
    if not holds:
        raise PlannerError(f"{node} {what}")


def verify(program: Program, schedule: Schedule, skipping: Collection[Node] = ()) -> None:
    """Checks that the schedule computes the program, and raises if it does not.

    `skipping` are the draws for which a worker can skip ahead in the stream.
    """
    _verify_layouts(program)
    _verify_state(program, skipping)
    _verify_order(program, schedule)


def _verify_layouts(program: Program) -> None:
    """Each input is there in the layout that its op asks for, and what meets is laid out alike."""
    facts = program.facts
    made: set[tuple[Out, Layout]] = set()
    elements: dict[Out, Layout] = {}
    written: list[tuple[Node, Layout]] = []
    loop_merges = []
    for instruction in program.instructions:
        if isinstance(instruction, Feed):
            _require(instruction.tensor.node.type == nodes.INPUT, instruction.tensor.node, "is fed")
            made.add((instruction.tensor, instruction.layout))
            continue
        if isinstance(instruction, Relayout):
            tensor, source, target = instruction
            _require((tensor, source) in made, tensor.node, f"is not there as {source}")
            is_possible = REPLICATED in (source, target) or (
                source == SUM and type(target) is Share
            )
            is_possible &= layouts.PRIVATE not in (source, target)
            is_possible &= target == SUM or not isinstance(target, Partial)
            _require(is_possible, tensor.node, f"cannot go from {source} to {target}")
            made.add((tensor, target))
            continue
        node, candidate = instruction
        if len(candidate.inputs) != len(node.inputs) or len(candidate.outputs) != len(node.dtypes):
            raise PlannerError(f"{node} lacks a layout")
        if nodes.is_loop_merge(node):
            loop_merges.append(instruction)
        elif not made.issuperset(zip(node.inputs, candidate.inputs)):
            for given, layout in zip(node.inputs, candidate.inputs):
                is_dead = node.type in nodes.MERGES and not facts.is_taken(given)
                _require(is_dead or (given, layout) in made, node, f"lacks {given} as {layout}")
        if node.type in nodes.FLOW:
            _verify_flow(program, node, candidate)
        elif node.role is Role.CONTAINER:
            _verify_container(program, node, candidate, elements, written)
        if node.type != nodes.INPUT:
            made.update(zip(node.outputs, candidate.outputs))
    for node, candidate in loop_merges:
        for given, layout in zip(node.inputs, candidate.inputs):
            _require((given, layout) in made or not facts.is_taken(given), node, f"lacks {given}")
    for node, layout in written:
        general = elements.get(program.step.handles.container_of(node), layout)
        _require(layouts.is_case_of(layout, general), node, f"puts {layout} among {general}")
    for fetch in program.fetches:
        _require((fetch, ON_CHIEF) in made, fetch.node, "does not reach the chief")
    for tensor, layout in made:
        if isinstance(layout, Split):
            _verify_length(program, tensor, layout)


def _verify_flow(program: Program, node: Node, candidate: Candidate) -> None:
    """Checks a control flow node: it passes its input on, and all workers take one branch."""
    passed = list(zip(node.inputs, candidate.inputs))
    if node.type in nodes.SWITCHES:
        _require(passed.pop()[1] is REPLICATED, node, "has a predicate that differs by worker")
        _require(candidate.outputs[0] == candidate.outputs[1], node, "changes a layout")
    for given, layout in passed:
        if program.facts.is_taken(given):
            is_kept = layouts.is_case_of(layout, candidate.outputs[0])
            _require(is_kept, node, f"passes {layout} on as {candidate.outputs[0]}")


def _verify_container(
    program: Program,
    node: Node,
    candidate: Candidate,
    elements: dict[Out, Layout],
    written: list[tuple[Node, Layout]],
) -> None:
    ports, container = containers.ports_of(node), program.step.handles.container_of(node)
    shift = -1 if ports is not None and ports.is_stacked else 0
    if ports is not None and ports.written is not None:
        written.append((node, joins.shifted(candidate.inputs[ports.written], shift)))
    if ports is None or ports.read is not None:
        read = (
            REPLICATED
            if ports is None
            else joins.shifted(candidate.outputs[ports.read or 0], shift)
        )
        _require(elements.setdefault(container, read) == read, node, "reads another layout")


def _verify_length(program: Program, tensor: Out, layout: Split) -> None:
    """The layout must not say that an axis has one length, where it is proven to have another."""
    dims = program.facts.of(tensor).dims
    _require(dims is not None and layout.axis < len(dims), tensor.node, f"has no axis for {layout}")
    if dims is not None and layout.outer is not None and layout.inner is not None:
        length = sizes.times(sizes.times(layout.outer, layout.inner), layout.factor)
        if length != dims[layout.axis] and sizes.symbols_of(length) == sizes.symbols_of(
            dims[layout.axis]
        ):
            raise PlannerError(f"{tensor.node} is {dims[layout.axis]} long, and so is not {layout}")


def _verify_state(program: Program, skipping: Collection[Node]) -> None:
    """Each op with state runs once, where its state is. Random streams move as they would."""
    runs: dict[Node, int] = collections.Counter()
    for instruction in program.instructions:
        if not isinstance(instruction, Compute) or instruction.node.role is Role.PLAIN:
            continue
        node, candidate = instruction
        runs[node] += 1
        if node.role is Role.WRITE:
            is_whole = all(_is_whole_or_share(each) for each in candidate.inputs)
            _require(is_whole, node, "would write different values on different workers")
        elif node.role in (Role.EFFECT, Role.ON_CHIEF) and node.type not in nodes.FLOW:
            is_on_chief = all(each is ON_CHIEF for each in [*candidate.inputs, *candidate.outputs])
            _require(is_on_chief, node, "needs the script's process")
        elif node.role is Role.DRAW and candidate.outputs[0] is not ON_CHIEF:
            is_cut = candidate.cut is not None
            _require(is_cut or node in skipping, node, "would draw differently on each worker")
            _require(node in skipping or not roles.is_seeded(node), node, "would repeat its stream")
    for node in program.step.order:
        if node.role not in (Role.PLAIN, Role.ON_CHIEF) or node.type in roles.ONLY_TALK:
            wanted = 1 if node in program.facts.nodes else 0
            _require(runs[node] == wanted, node, f"runs {runs[node]} times")


def _is_whole_or_share(layout: Layout) -> bool:
    return layout is REPLICATED or type(layout) is Share


def _verify_order(program: Program, schedule: Schedule) -> None:
    """The order is one that TensorFlow allows, and leaves no two uses of a variable to race."""
    step, done = program.step, set()
    for instruction in program.instructions:
        if isinstance(instruction, Compute):
            node = instruction.node
            if node.controls or node in step.after:
                for before in [*node.controls, *step.after.get(node, ())]:
                    is_done = before in done or before not in program.facts.nodes
                    _require(is_done, node, f"comes before {before}")
                    _require(
                        before not in schedule.late or node in schedule.late, node, "is not late"
                    )
            if node.role in (Role.WRITE, Role.EFFECT):
                _require(node in schedule.gated or node in schedule.early, node, "evades the gate")
            done.add(node)
        elif isinstance(instruction, Relayout) and instruction.is_collective:
            node = instruction.tensor.node
            is_in_time = node not in schedule.late or isinstance(instruction.source, Share)
            _require(is_in_time, node, "is sent after the gate, which waits for it")
    last_writes: dict[Node, Node] = {}
    reads: dict[Node, list[Node]] = collections.defaultdict(list)
    for node, variable, is_write in accesses.find(step.order, step.handles):
        earlier = [last_writes[variable]] if variable in last_writes else []
        if is_write:
            earlier += reads.pop(variable, [])
            last_writes[variable] = node
        else:
            reads[variable].append(node)
        _require(set(step.after.get(node, ())).issuperset(earlier), node, f"races for {variable}")
