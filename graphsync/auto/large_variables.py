"""Chooses which variables are split over the workers, because they would not fit on each."""

from __future__ import annotations

import collections
from typing import Collection, Iterable, Sequence

from graphsync.analysis import ancestry
from graphsync.analysis.op_types import LOOKUPS
from graphsync.auto.fitting import BYTES_TO_CUT_AN_OP
from graphsync.compat import Graph, Operation, tf
from graphsync.ops import variables
from graphsync.partition.layouts import Share

LEAST_BYTES = 256 << 10  # Splitting a smaller one would save less than its collectives take.
_SHARE_OF_THE_ROOM = 0.7  # The rest is for the activations.


def among(ops: Iterable[Operation]) -> list[Operation]:
    """The variables that could be split."""
    held = [op for op in ops if variables.bytes_held_by(op) >= LEAST_BYTES]
    return [op for op in held if op.get_attr("dtype").is_floating and not op.control_inputs]


def layouts_of(held: Sequence[Operation], graph: Graph) -> dict[str, Share]:
    """Variables of one shape are split alike, so a slot's rows lie with those of its table."""
    tables = {variables.static_shape(op) for op in _tables(graph)}
    shapes = {op.name: variables.static_shape(op) for op in held}
    return {name: Share(shape, by_rows=shape in tables) for name, shape in shapes.items()}


def _tables(graph: Graph) -> list[Operation]:
    sources = [ancestry.origin(op.inputs[0]) for op in graph.get_operations() if op.type in LOOKUPS]
    return among(set(sources))


def _with_dense_gradients(graph: Graph) -> set[Operation]:
    """The trained variables, but for the tables, whose gradients have only some rows."""
    trained = {variable.op for variable in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
    return trained.difference(_tables(graph))


def _bytes_in_a_step(
    held: Sequence[Operation], dense: set[Operation], split: Collection[Operation], workers: int
) -> float:
    """What each worker has of these variables, and of the gradients of the `dense` ones."""
    total = 0.0
    for op in held:
        nbytes = variables.bytes_held_by(op) / (workers if op in split else 1)
        total += 2 * nbytes if op in dense else nbytes
    return total


def room_for(held: Sequence[Operation], graph: Graph, workers: int) -> float:
    """What each worker needs, if all of them are split."""
    dense = _with_dense_gradients(graph)
    return _bytes_in_a_step(held, dense, set(held), workers) / _SHARE_OF_THE_ROOM


def to_split(
    held: Sequence[Operation], graph: Graph, workers: int, room: float, is_on_card: bool
) -> list[Operation]:
    """The variables to split: as few as leave room for a step, and the largest first."""
    by_shape = collections.defaultdict(list)
    for op in held:
        by_shape[variables.static_shape(op)].append(op)
    groups = sorted(by_shape.values(), key=lambda ops: -variables.bytes_held_by(ops[0]))
    chosen: set[Operation] = set()
    dense = _with_dense_gradients(graph)
    while groups and workers > 1:
        if _bytes_in_a_step(held, dense, chosen, workers) <= _SHARE_OF_THE_ROOM * room:
            break
        if not (chosen or is_on_card):  # A step with shares is always cut, which takes room too.
            room -= BYTES_TO_CUT_AN_OP * graph.version
        chosen.update(groups.pop(0))
    return [op for op in held if op in chosen]
