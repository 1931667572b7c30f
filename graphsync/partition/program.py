"""A step's ops with their layouts, and each change of layout as an instruction of its own."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence, Union

from graphsync.partition.candidates import Candidate
from graphsync.partition.definitions import is_number
from graphsync.partition.inference.facts import Facts
from graphsync.partition.layouts import ON_CHIEF, PRIVATE, REPLICATED, SUM, Layout, Share
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import Node, Out, Unsplittable
from graphsync.partition.step.step import Step


class Compute(NamedTuple):
    """Runs a node. It reads each input in the layout that the candidate asks for."""

    node: Node
    candidate: Candidate


class Feed(NamedTuple):
    """The chief hands the workers an input of the step, in that layout."""

    tensor: Out
    layout: Layout


class Relayout(NamedTuple):
    """Makes a tensor available in one more layout. Most kinds pass through `REPLICATED`."""

    tensor: Out
    source: Layout
    target: Layout

    @property
    def is_collective(self) -> bool:
        return self.source is not REPLICATED


Instruction = Union[Compute, Feed, Relayout]


class Program(NamedTuple):
    step: Step
    facts: Facts
    instructions: Sequence[Instruction]  # In an order in which one thread could run them.
    fetches: Sequence[Out]  # The chief gets each of them whole.


def build(
    step: Step, facts: Facts, assignment: Mapping[Node, Candidate], fetches: Sequence[Out]
) -> Program:
    """The program for an assignment.

    A change of layout follows its tensor at once, so it lies outside its readers' loops.
    """
    wanted: dict[Out, dict[Layout, None]] = {}
    for fetch in fetches:
        if not facts.is_taken(fetch):
            raise Unsplittable("it asks for a branch that is not taken", fetch.node)
        wanted.setdefault(fetch, {})[ON_CHIEF] = None
    for node in reversed(list(facts.nodes)):
        asked = [assignment[node].inputs]
        if nodes.is_invariant(node):  # It enters once for each layout, and no turn converts it.
            asked = [each.inputs for each in _enters(assignment[node], wanted.get(Out(node), {}))]
        for inputs in asked:
            for given, layout in zip(node.inputs, inputs):
                own = assignment.get(given.node)
                is_input = given.node.type == nodes.INPUT or given.node.type in nodes.ENTERS
                if own is not None and (is_input or own.outputs[given.port] != layout):
                    wanted.setdefault(given, {})[layout] = None
    instructions: list[Instruction] = []
    for node in facts.nodes:
        candidate = assignment[node]
        if nodes.is_invariant(node):
            own_layouts = wanted.get(Out(node), {})
            instructions += [Compute(node, each) for each in _enters(candidate, own_layouts)]
            if ON_CHIEF in own_layouts and candidate.outputs[0] is not ON_CHIEF:
                instructions.append(Relayout(Out(node), REPLICATED, ON_CHIEF))
            continue
        instructions.append(Compute(node, candidate))
        for output, own_layout in zip(node.outputs, candidate.outputs):
            if output in wanted and facts.is_taken(output):
                instructions += _providing(output, own_layout, list(wanted[output]))
    return Program(step, facts, instructions, tuple(fetches))


def _enters(candidate: Candidate, wanted: Mapping[Layout, None]) -> list[Candidate]:
    if candidate.outputs[0] is ON_CHIEF:
        return [candidate]
    entering = dict.fromkeys(REPLICATED if each is ON_CHIEF else each for each in wanted)
    return [Candidate([each], [each]) for each in entering] or [candidate]


def _providing(tensor: Out, own: Layout, wanted: Sequence[Layout]) -> list[Instruction]:
    result: list[Instruction] = []
    if tensor.node.type == nodes.INPUT:  # The chief has it whole, so nothing is gathered.
        fed = [each if each in (own, ON_CHIEF) else REPLICATED for each in wanted]
        result += [Feed(tensor, layout) for layout in dict.fromkeys(fed)]
        missing, own = [each for each in wanted if each not in fed], REPLICATED
    else:
        missing = [each for each in wanted if each != own]
    if missing and (own == PRIVATE or not (own is REPLICATED or is_number(tensor.dtype))):
        raise Unsplittable(f"{tensor.node.type} gives what cannot be sent to a worker", tensor.node)
    is_scattered = own == SUM and tensor.dtype.is_floating
    shares = [each for each in missing if is_scattered and isinstance(each, Share)]
    result += [Relayout(tensor, own, each) for each in shares]
    missing = [each for each in missing if each not in shares]
    if missing and own is not REPLICATED:
        result.append(Relayout(tensor, own, REPLICATED))
    return result + [
        Relayout(tensor, REPLICATED, each) for each in missing if each is not REPLICATED
    ]
