"""One kind of step: the runs of a Session with the same fetches and feeds."""

from __future__ import annotations

import traceback
from typing import Any, Hashable, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import streams
from graphsync.auto.records import Record, Refusal
from graphsync.auto.replicas import Replicas
from graphsync.compat import BaseSession, Operation, SessionCallable, tf
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.operands import as_array
from graphsync.partition import plan as planning
from graphsync.partition.inference.assumptions import PRODUCTS, History, Inputs
from graphsync.partition.lowering import whole
from graphsync.partition.lowering.calls import Mode
from graphsync.partition.lowering.lowered import Branch, Lowered
from graphsync.partition.plan import NoRows, Options, Plan
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import step as steps
from graphsync.partition.step.nodes import Node, Out, Unsplittable
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Request, Step
from graphsync.util import frames

_MOST_PLANS = 12


class NoModel(Unsplittable):
    """The step has neither a variable nor a product."""


class Planned:
    """A plan, and how far it is trusted."""

    def __init__(self, plan: Plan, workers: int) -> None:
        self.plan, self.least_rows = plan, plan.least_rows(workers)
        self.lowered: Lowered | None = None  # Once it has been compared with the whole step.
        self.trusted: set[Branch] = set()  # The branches that those runs have taken.
        self.sharded: Planned | None = None
        self.shardable_elements = sum(layout.elements for layout in plan.shardable().values())
        step = plan.program.step
        early = [variable for node in plan.schedule.early for variable in step.written_by(node)]
        self.written_early = list(dict.fromkeys(early))


class StepKind:
    """The runs of a Session that have the same fetches and feeds, with their plans."""

    def __init__(
        self, sess: BaseSession, request: Request, record: Record, options: Options
    ) -> None:
        self.sess, self.request, self.record, self.options = sess, request, record, options
        self.step: Step | None = None
        self.copies: dict[Hashable, Lowered] = {}  # See `copy_of_whole`.
        self.watch: Any = None  # The `Watch` over its memory.
        self._literal: Step | None = None
        self._history = History()
        self._plans: list[Planned] = []
        self._rowless: set[Hashable] = set()  # The inputs' shapes for which no plan was found.
        self._callables: dict[Hashable, SessionCallable] = {}

    def refuse(self, refusal: Refusal, reason: str, op: Node | Operation | None = None) -> None:
        """Has the chief run this kind of step alone from now on."""
        self.record.refusal = refusal
        self.record.reason = reason + (f" ({frames.line_of(op)})" if op is not None else "")
        self.step, self._literal, self._plans = None, None, []

    def give_up(self, error: Exception) -> None:
        """Leaves the step to the script's own graph, whatever error has stopped the planner."""
        if isinstance(error, Unsplittable):
            refusal = Refusal.NO_MODEL if isinstance(error, NoModel) else Refusal.UNSPLITTABLE
            return self.refuse(refusal, str(error), error.op)
        self.refuse(Refusal.BUG, self.reason_for(error))

    @staticmethod
    def reason_for(error: Exception) -> str:
        """Why the planner has stopped. It completes "... as"."""
        if isinstance(error, Unsplittable):
            return str(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"graphsync has a bug: {error!r} in {place.name}"

    def read(self) -> Step | None:
        if self.step is None and self.record.refusal is None:
            try:
                with planning.without_garbage_collection():
                    self.step = steps.read(self.request)
                _check_worth(self.step)
                streams.check(self.step)
            except Exception as error:
                self.give_up(error)
        return self.step

    def literal(self) -> Step:
        """The step as the script has built it, with nothing rewritten or left out."""
        if self._literal is None:
            with planning.without_garbage_collection():
                self._literal = steps.read(self.request, steps.Form.LITERAL)
        return self._literal

    def _call(self, feeds: Inputs, fetches: Sequence[str], targets: Sequence[str]) -> list[Any]:
        key = tuple(feeds), tuple(fetches), tuple(targets)
        if key not in self._callables:
            self._callables[key] = extension.make_callable(self.sess, *key)
        return compat.with_errors_of(self.sess, self._callables[key], *feeds.values())

    def take_input(self, step: Step, feeds: Inputs) -> dict[str, np.ndarray]:
        inputs = dict(feeds)
        if step.taken or step.input_targets:
            inputs.update(
                zip(step.taken, map(as_array, self._call(feeds, step.taken, step.input_targets)))
            )
        return inputs

    def run_whole(self, step: Step, inputs: Inputs, more: Sequence[str] = ()) -> list[Any]:
        """Runs the script's own graph, once its input has been taken. It fetches `more` as well."""
        targets = [op.name for op in self.request.targets if op.name not in step.input_targets]
        wanted = [*(tensor.name for tensor in self.request.fetches), *more]
        fetches = [name for name in dict.fromkeys(wanted) if name not in inputs]
        found = self._call(inputs, fetches, targets) if fetches or targets else []
        values = dict(zip(fetches, found))
        return [values[name] if name in values else inputs[name][()] for name in wanted]

    def find_plan(self, inputs: Inputs) -> tuple[Planned, Mapping[Symbol, int]] | None:
        """A plan that holds for these inputs, with the values of its symbols."""
        for planned in self._plans:
            given = planned.plan.sizes_in(inputs)
            if given is not None:
                return planned, given
        return None

    def may_plan(self, step: Step, inputs: Inputs) -> bool:
        tried = len(self._plans) + len(self._rowless)
        return tried < _MOST_PLANS and _shapes(step, inputs) not in self._rowless

    def make_plan(self, step: Step, inputs: Inputs, workers: int) -> None:
        try:
            plan = planning.make(step, inputs, self._history, self.options)
        except NoRows as error:
            self._rowless.add(_shapes(step, inputs))
            self.record.reason = str(error)
            return
        if not self._plans:
            self.record.note_cost(plan.cost)
        self._plans.append(Planned(plan, workers))
        self._plans.sort(key=lambda planned: -round(planned.plan.cost.share, 1))

    def draw_on_chief(self) -> None:
        """Stops the workers from making their own rows of a seeded draw."""
        self.options, self._plans = self.options._replace(least_skipping_draw=None), []


def copy_of_whole(
    kind: StepKind, replicas: Replicas, more: Sequence[Out] = (), mode: Mode = Mode.RECORD
) -> Lowered:
    """A copy of the whole step that keeps a journal, and also fetches `more`."""
    key = tuple(more), mode
    if key not in kind.copies:
        fetches = [*kind.literal().fetches, *more]
        copy = whole.lower(kind.literal(), planning.new_prefix(), mode, fetches)
        replicas.load([copy], is_alone=True)
        kind.copies[key] = copy
    return kind.copies[key]


def _shapes(step: Step, inputs: Inputs) -> tuple[tuple[int, ...], ...]:
    return tuple(inputs[name].shape for name in step.inputs)


def _check_worth(step: Step) -> None:
    examples = {node.definition: node for node in step.order}.values()
    specs = [tf.DeviceSpec.from_string(name) for name in {n.definition.device for n in examples}]
    numbers = {(spec.device_type, spec.device_index or 0) for spec in specs if spec.device_type}
    is_remote = any(spec.job not in (None, "localhost") for spec in specs)
    if is_remote or len(numbers) > len({device_type for device_type, _ in numbers}):
        raise Unsplittable("it is spread over several devices already")
    if not any(n.role is Role.VARIABLE or n.type.startswith(PRODUCTS) for n in examples):
        raise NoModel("it runs no model")
