"""The NodeDefs of a plan, and what a worker needs to run them."""

from __future__ import annotations

import enum
from typing import Collection, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from graphsync import compat
from graphsync.compat import tf
from graphsync.partition import definitions, sizes
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.layouts import ON_CHIEF, Layout, Position, Share, Split
from graphsync.partition.lowering import numbers
from graphsync.partition.lowering.crossing import Crossing
from graphsync.partition.lowering.numbers import Number
from graphsync.partition.lowering.writer import Collective, Who
from graphsync.partition.sizes import Size, Symbol
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import Node, Out

Branch = Tuple[str, bool]  # The name of a predicate, and its value.
SHARE = "graphsync_share/"  # In front of a variable's name, for a worker's share of it.
NEW_BRANCH = "graphsync --auto: this branch is new, so the run is repeated and compared"


class Purpose(enum.Enum):
    """What a PyFunc on the chief stands for. Whoever loads the plan gives it its function."""

    DRAW = "the script's own kernel draws, as it has the count of what was drawn before"
    PYTHON = "the script's function, whose result is kept in case the run is given up"
    RECORD = "keeps the outputs of an op"
    REPLAY = "gives the outputs that were kept"
    BRANCH = "notes the way of a predicate"
    COMMIT = "from here on the run cannot be given up"


class Call(NamedTuple):
    purpose: Purpose
    node: Node | None = None
    name: str = ""  # Of a predicate.


class Stream(NamedTuple):
    """A draw of which each worker makes its own rows. It is fed its generator's state."""

    node: Node
    placeholder: str
    dims: Sequence[Size]
    rows: Size
    each: Size  # The numbers in a row.


class Signature(NamedTuple):
    """How one worker runs a plan. What crosses is fed last, and fetched first."""

    prefix: str
    feeds: Sequence[str]
    fetches: Sequence[str]
    targets: Sequence[str]
    crossing: Crossing | None
    collectives: Sequence[Collective]


class Lowered(NamedTuple):
    prefix: str
    graphs: Mapping[Who, tf.GraphDef]
    feeds: Sequence[tuple[str, str, Layout]]  # The script's tensor, the placeholder, its layout.
    fetches: Sequence[str]
    targets: Sequence[str]
    calls: Mapping[str, Call]
    shared: Sequence[Node]  # The script's own nodes, which the plan uses as they are.
    on_chief: Collection[str] = ()  # The nodes that only the chief runs.
    collectives: Sequence[Collective] = ()
    numbers: tuple[str, Sequence[Number]] | None = None
    # The chief is fed which of these branches may be taken.
    guards: tuple[str, Sequence[Branch]] | None = None
    streams: Sequence[Stream] = ()
    shares: Mapping[Node, Share] = {}  # The variables that it needs in shares.
    crossing: Crossing | None = None  # If it is only one segment of the step.

    @property
    def variables(self) -> list[Node]:
        """The variables that the plan needs whole."""
        return [n for n in self.shared if n.role is roles.Role.VARIABLE]

    def placeholders(self, is_chief: bool) -> list[str]:
        names = [name for _, name, layout in self.feeds if is_chief or layout is not ON_CHIEF]
        if self.numbers is not None:
            names.append(self.numbers[0])
        if self.guards is not None and is_chief:
            names.append(self.guards[0])
        return names + [stream.placeholder for stream in self.streams]

    def signature(self, is_chief: bool) -> Signature:
        feeds, fetches = self.placeholders(is_chief), list(self.fetches) if is_chief else []
        crossing = None if self.crossing is None else self.crossing.on(is_chief)
        if crossing is not None:
            feeds += crossing.placeholders
            fetches = [*(keep.tensor for keep in crossing.keeps), *fetches]
        return Signature(self.prefix, feeds, fetches, self.targets, crossing, self.collectives)

    def values_for(
        self,
        inputs: Inputs,
        given: Mapping[Symbol, int],
        position: Position,
        trusted: Collection[Branch] = (),
    ) -> list[np.ndarray]:
        """The values for a worker's `placeholders`, but for those of the streams."""
        values, is_chief = [], position.rank == 0
        for tensor, _, layout in self.feeds:
            if isinstance(layout, Split):
                run = slice(*position.bounds(sizes.evaluate(layout.factor, given)))
                values.append(inputs[tensor][(slice(None),) * layout.axis + (run,)])
            elif is_chief or layout is not ON_CHIEF:
                values.append(inputs[tensor])
        if self.numbers is not None:
            values.append(numbers.values_of(self.numbers[1], given, position))
        if self.guards is not None and is_chief:
            values.append(np.array([branch in trusted for branch in self.guards[1]], np.int32))
        return values


def graph_def_of(plans: Sequence[Lowered], is_chief: bool) -> tf.GraphDef:
    """The nodes of these plans for one worker, without the collectives and the shared nodes."""
    result = tf.GraphDef()
    for plan in plans:
        result.MergeFrom(plan.graphs[Who.ALL])
        result.MergeFrom(plan.graphs[Who.CHIEF if is_chief else Who.EXECUTORS])
    return result


def shared_nodes(plans: Sequence[Lowered]) -> list[Node]:
    return list(dict.fromkeys(node for plan in plans for node in plan.shared))


def shared_proto(node: Node, is_chief: bool) -> tf.NodeDef:
    """A shared node, for a Session that does not have the script's graph.

    An executor's handles are zeros.
    """
    proto = tf.NodeDef(name=node.name)
    if roles.is_handle(node) and not is_chief:
        proto.MergeFrom(definitions.constant(0, tf.int32).proto)
    else:
        proto.MergeFrom(node.definition.proto)
        if node.colocation:
            proto.attr[compat.COLOCATION].list.s.extend(node.colocation)
    return proto


def is_shared(node: Node) -> bool:
    """Whether plans use the script's own node: a variable, a handle or a large constant."""
    is_large_constant = node.type == "Const" and node.definition.is_large
    is_own = node.role is roles.Role.VARIABLE or is_large_constant
    return (is_own or roles.is_handle(node)) and node.is_in_script and not node.controls


def branch_of(predicate: Out, way: int) -> Branch:
    return predicate.name, bool(way)
