"""Makes the plan for a step: the best program that a few guesses about its rows lead to."""

from __future__ import annotations

import contextlib
import gc
import itertools
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from graphsync.compat import tf
from graphsync.partition import assignment, cost, program, schedule, sharding, sizes, verify
from graphsync.partition.assignment import Assignment, Limits, Override
from graphsync.partition.cost import Cost
from graphsync.partition.inference import assumptions, facts
from graphsync.partition.inference.assumptions import Guess, History, Inputs
from graphsync.partition.layouts import Share, Split
from graphsync.partition.lowering import split
from graphsync.partition.lowering.calls import Mode
from graphsync.partition.lowering.lowered import Branch, Lowered
from graphsync.partition.lowering.operations import SKIPPING_DRAWS
from graphsync.partition.program import Program
from graphsync.partition.schedule import Schedule
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out, Unsplittable
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Step

_GOOD_SHARE = 0.9
_LEAST_SHARE = 0.005  # Less would be reported as 0%.
_prefixes = itertools.count()


class NoRows(Unsplittable):
    """These inputs have no rows to split. Inputs of other shapes may."""


class Options(NamedTuple):
    # Each worker makes its own rows of a seeded draw of at least so many numbers. None is never.
    least_skipping_draw: int | None = 1 << 14
    override: Override | None = None
    repeats_draws: bool = False  # For this and the next, see `Limits`.
    whole_loops: Collection[str] = ()
    shares: Mapping[str, Share] = {}  # The variables that are split, by name.


class Plan(NamedTuple):
    """What every worker runs for one kind of step, at any inputs that `sizes_in` accepts."""

    program: Program
    assignment: Assignment
    schedule: Schedule
    cost: Cost
    skipping: Collection[Node]  # The draws that can begin anywhere in their stream.
    is_sharded: bool = False

    def sizes_in(self, inputs: Inputs) -> Mapping[Symbol, int] | None:
        """The value of each of its symbols, or None if the plan does not hold for these inputs."""
        return self.program.facts.assumptions.check(inputs)

    def rows(self, given: Mapping[Symbol, int]) -> int:
        return sizes.evaluate(self.program.facts.assumptions.rows, given)

    def least_rows(self, workers: int) -> int:
        """The fewest rows that so many workers can share.

        Each worker needs a row. A single row is broadcast, which hides a mismatch of lengths.
        So if two lengths that must be equal are not proven to be, one worker needs two rows.
        """
        for node, candidate in self.assignment.items():
            own = self.program.facts.nodes[node]
            if candidate.cut is not None and own.factors is not None and own.factors.broadcasts:
                lengths = {
                    (fact.dims or ())[layout.axis]
                    for fact, layout in zip(own.inputs, candidate.inputs)
                    if isinstance(layout, Split)
                }
                if len(lengths) > 1:
                    return workers + 1
        return workers

    def lower(self, mode: Mode = Mode.RUN, trusted: Collection[Branch] = ()) -> Lowered:
        with without_garbage_collection():
            return split.lower(self.program, self.schedule, new_prefix(), mode, trusted)

    def shardable(self) -> Mapping[str, Share]:
        return sharding.slots_worth_sharing(self.program.step, self.assignment)

    def sharded(self) -> Plan:
        """The same plan, in which each worker has only a share of the `shardable` slots."""
        step, proven = self.program.step, self.program.facts
        chosen = sharding.spread(step, proven, self.assignment, self.shardable())
        return self._rebuilt(chosen, self.program.fetches)._replace(is_sharded=True)

    def fetching(self, fetches: Sequence[Out]) -> Plan:
        """The same plan, with other fetches."""
        return self._rebuilt(self.assignment, fetches)

    def _rebuilt(self, chosen: Assignment, fetches: Sequence[Out]) -> Plan:
        with without_garbage_collection():
            built = program.build(self.program.step, self.program.facts, chosen, fetches)
            return _checked(built, chosen, self.cost, self.skipping)


def new_prefix() -> str:
    return f"graphsync_plan_{next(_prefixes)}/"


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pauses the collector, which would visit the whole graph again and again while planning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def make(step: Step, inputs: Inputs, history: History, options: Options = Options()) -> Plan:  # noqa: B008
    """The plan that splits the most work. It adds these inputs to the `history`."""
    history.add(step, inputs)
    best = None
    with without_garbage_collection():
        for guess in assumptions.guesses(step, inputs):
            tried = _try(step, assumptions.assume(step, inputs, guess, history), options)
            share = round(tried.cost.product_share, 2)
            if best is None or share > round(best.cost.product_share, 2):
                best = tried
            if best.cost.product_share >= _GOOD_SHARE:
                break
        is_poor = best is None or best.cost.product_share < _GOOD_SHARE
        if is_poor and _has_one_row(step, inputs):
            raise NoRows("its batch has a single row")
        if best is None:
            raise NoRows("none of its inputs has rows")
        if best.cost.share < _LEAST_SHARE:
            raise NoRows("none of its work is done row by row")
        return _checked(*best)


def make_whole(step: Step, inputs: Inputs, history: History, options: Options) -> Plan:
    """A plan in which nothing is split, and which so relies on no rule."""
    history.add(step, inputs)
    with without_garbage_collection():
        assumed = assumptions.assume(step, inputs, Guess(-1, {}, fixes_rows=True), history)
        return _checked(*_try(step, assumed, options, is_whole=True))


class _Tried(NamedTuple):
    program: Program
    assignment: Assignment
    cost: Cost
    skipping: Collection[Node]


def _try(
    step: Step, assumed: assumptions.Assumptions, options: Options, is_whole: bool = False
) -> _Tried:
    proven = facts.infer(step, assumed)
    skipping = {
        node
        for node, own in proven.nodes.items()
        if node.role is Role.DRAW and _may_skip(node, own, options)
    }
    limits = Limits(
        skipping, options.repeats_draws, options.whole_loops, is_whole, options.override
    )
    chosen = assignment.assign(step, proven, limits)
    chosen = sharding.spread(step, proven, chosen, options.shares)
    built = program.build(step, proven, chosen, step.fetches)
    return _Tried(built, chosen, cost.of_program(built), skipping)


def _may_skip(node: Node, own: facts.NodeFacts, options: Options) -> bool:
    """Whether each worker may make its own rows of a draw.

    The chief must know, before the step begins, how far the draw will move its stream.
    """
    least = options.least_skipping_draw
    if least is None or node.type not in SKIPPING_DRAWS or node.dtypes[0] != tf.float32:
        return False
    if sizes.estimate(sizes.product(own.outputs[0].dims or ())) < least:
        return False
    if roles.is_seeded(node):
        return node.scope is TOP_LEVEL
    return options.repeats_draws and not node.scope.frames


def _checked(built: Program, chosen: Assignment, found: Cost, skipping: Collection[Node]) -> Plan:
    order = schedule.schedule(built)
    verify.verify(built, order, skipping)
    return Plan(built, chosen, order, found, skipping)


def _has_one_row(step: Step, inputs: Inputs) -> bool:
    largest = max((inputs[name] for name in step.inputs), key=lambda each: each.size, default=None)
    return largest is not None and largest.shape[:1] == (1,)
