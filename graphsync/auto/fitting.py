"""Finds, for one kind of step, whether its inputs fit in memory, and else how to cut it."""

from __future__ import annotations

import math
from typing import Iterator, Mapping, NamedTuple, Sequence

from graphsync.auto.room import Reading
from graphsync.ops import variables
from graphsync.partition import plan as planning
from graphsync.partition.inference.assumptions import History, Inputs
from graphsync.partition.lowering import segments as lowering
from graphsync.partition.lowering.lowered import Branch, Lowered
from graphsync.partition.memory import pruning, search, segments, tasks
from graphsync.partition.memory.footprint import Amounts, Device, Footprint
from graphsync.partition.memory.search import Fit, Search
from graphsync.partition.memory.segments import Room
from graphsync.partition.memory.tasks import TaskGraph
from graphsync.partition.plan import NoRows, Options, Plan
from graphsync.partition.sharding import NeedsWhole
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import step as steps
from graphsync.partition.step.nodes import Unsplittable
from graphsync.partition.step.step import Form, Request, Step

_MOST_GRAPHS, _MOST_SIZES = 12, 16
_WORTH_ANOTHER_FORM = 0.9
_FEW_PASSES = 6
BYTES_TO_CUT_AN_OP = 24 << 10  # Of the host: for planning, and for TensorFlow's kernels.
_OPS_OF_ANY_CUT = 600
_ONE_MORE_FORWARD_PASS = 1.4


class Sized(NamedTuple):
    """A task graph, at the sizes of one run's inputs."""

    given: Mapping[Symbol, int]
    amounts: Amounts


class Variant(NamedTuple):
    form: Form
    recomputes_in_loops: bool = False
    is_pruned: bool = True  # Or else it describes a run in one piece, and cannot be cut.


class Graphs:
    """The task graphs of one variant of a step. Each holds for inputs of certain shapes."""

    def __init__(self, request: Request, variant: Variant, options: Options) -> None:
        self._request, self._variant = request, variant
        self._options = options._replace(repeats_draws=variant.is_pruned)
        self._step: Step | None = None
        self._history = History()
        self._graphs: list[TaskGraph] = []
        self._amounts: list[Amounts] = []  # The latest last.

    @property
    def step(self) -> Step:
        if self._step is None:
            with planning.without_garbage_collection():
                self._step = steps.read(
                    self._request, self._variant.form, self._variant.recomputes_in_loops
                )
        return self._step

    def find(self, inputs: Inputs) -> tuple[TaskGraph, Mapping[Symbol, int]]:
        for graph in self._graphs:
            given = graph.plan.sizes_in(inputs)
            if given is not None:
                return graph, given
        with planning.without_garbage_collection():
            graph = tasks.build(self._plan(inputs))
            _refuse_early_writes(graph.plan, self._options)
            if self._variant.is_pruned:
                graph = pruning.prune(graph)
        self._graphs = [*self._graphs[-_MOST_GRAPHS:], graph]
        given = graph.plan.sizes_in(inputs)
        assert given is not None
        return graph, given

    def _plan(self, inputs: Inputs) -> Plan:
        if self._variant.form is Form.WHOLE:
            return planning.make_whole(self.step, inputs, self._history, self._options)
        while True:
            plan = planning.make(self.step, inputs, self._history, self._options)
            loops = tasks.loops_to_keep_whole(plan)
            if not loops or not self._variant.is_pruned:
                return plan
            assert loops.isdisjoint(self._options.whole_loops)
            self._options = self._options._replace(whole_loops={*self._options.whole_loops, *loops})

    def sized(self, graph: TaskGraph, given: Mapping[Symbol, int], device: Device) -> Sized:
        for amounts in self._amounts:
            if amounts.graph is graph and amounts.sizes.items() <= given.items():
                return Sized(given, amounts)
        with planning.without_garbage_collection():
            amounts = Amounts(graph, given, device)
        self._amounts = [*self._amounts[-1:], amounts]
        return Sized(given, amounts)


def _refuse_early_writes(plan: Plan, options: Options) -> None:
    """Refuses an early write to a split variable: to undo it, the chief would need all of it."""
    for node in plan.schedule.early:
        for variable in plan.program.step.written_by(node):
            if variable.name in options.shares:
                raise NeedsWhole(variable, node)


class Cut:
    """A step in segments. It serves any number of parts, and all inputs that suit its plan."""

    def __init__(self, graphs: Graphs, fit: Fit, amounts: Amounts) -> None:
        self.graphs, self.fit = graphs, fit
        self.lowered: Sequence[Lowered] = lowering.lower(fit, amounts)
        self.repeated_share = fit.repeated_share(amounts)
        self.trusted: set[Branch] | None = None  # Once it has been compared, the branches taken.
        self.symbols = list(amounts.sizes)
        self.by_sizes: dict[tuple[int, ...], Fit] = {}  # By the values of those symbols.
        plan = fit.graph.plan
        early = [v for node in plan.schedule.early for v in plan.program.step.written_by(node)]
        self.written_early = [variable.name for variable in dict.fromkeys(early)]


class Choice(NamedTuple):
    cut: Cut
    fit: Fit
    given: Mapping[Symbol, int]


class DoesNotFit(Exception):
    def __init__(self, smallest: tuple[Fit, Amounts] | None, reason: str) -> None:
        """`smallest` needs the least memory. If there is none, `reason` says why."""
        super().__init__(reason)
        self.smallest = smallest


class _Candidate(NamedTuple):
    graphs: Graphs
    sized: Sized
    search: Search


class Found(NamedTuple):
    graphs: Graphs
    sized: Sized
    fit: Fit


def _fastest(candidates: Iterator[_Candidate], room: Room, tried: list[_Candidate]) -> Found | None:
    """The fastest fit among the candidates, which it adds to `tried`.

    Searching takes time too, so the quick searches come first.
    """
    best: Found | None = None
    with_parts, ideal_secs = [], math.inf
    for candidate in candidates:
        tried.append(candidate)
        # Among several workers, a form that is not split has a much longer ideal time.
        ideal_secs = min(ideal_secs, candidate.search.ideal_secs)
        has_parts = candidate.sized.amounts.graph.has_parts
        if has_parts:
            with_parts.append(candidate)
        if candidate.search.passes <= _FEW_PASSES:
            fit = candidate.search.fastest(room, cuts_passes=not has_parts)
            best = _better(best, candidate, fit)
            if best is not None and best.fit.usage.secs < search.CLOSE_TO_IDEAL * ideal_secs:
                return best
    for candidate in with_parts:
        worth_a_search = _ONE_MORE_FORWARD_PASS * candidate.search.ideal_secs
        if best is None or best.fit.usage.secs > worth_a_search:
            best = _better(best, candidate, candidate.search.fastest(room))
    return best


def _better(best: Found | None, candidate: _Candidate, fit: Fit | None) -> Found | None:
    """The `best` so far, unless the candidate's fit is clearly faster."""
    if fit is None:
        return best
    if best is not None and fit.usage.secs >= _WORTH_ANOTHER_FORM * best.fit.usage.secs:
        return best
    return Found(candidate.graphs, candidate.sized, fit)


class Fitter:
    """Estimates the memory of one kind of step, and keeps the cuts that were made for it."""

    def __init__(self, request: Request, options: Options, workers: int) -> None:
        self._request, self._workers, self._has_shares = request, workers, bool(options.shares)
        self.whole = Graphs(
            request, Variant(Form.WHOLE, is_pruned=False), options._replace(shares={})
        )
        self._usual, self._with_loops = (
            [Graphs(request, Variant(form, in_loops), options) for form in (Form.SPLIT, Form.WHOLE)]
            for in_loops in (False, True)
        )
        self._cuts: list[Cut] = []
        self._fitting: list[tuple[TaskGraph, Mapping[Symbol, int]]] = []  # Sizes that fit whole.
        self.most_bytes = math.inf  # An estimate above this has proved too much.
        self.may_use_rules = True

    def with_options(self, options: Options, workers: int) -> Fitter:
        """A fitter for other options, with what this has learnt of the memory and with no cuts."""
        result = Fitter(self._request, options, workers)
        result.whole, result.most_bytes = self.whole, self.most_bytes
        result.may_use_rules = self.may_use_rules
        return result

    # Whole.

    def is_known_to_fit(self, inputs: Inputs) -> bool:
        """Whether the step has fitted whole with inputs that were nowhere smaller than these."""
        graph, given = self.whole.find(inputs)
        return any(
            other is graph and all(given[symbol] <= size for symbol, size in sizes.items())
            for other, sizes in self._fitting
        )

    def whole_bytes(self, inputs: Inputs, device: Device) -> float:
        """The peak of the script's own graph, besides the variables."""
        amounts = self.whole.sized(*self.whole.find(inputs), device).amounts
        order = search.as_tensorflow_runs_it(amounts.graph)
        return max(Footprint(amounts, 1, 1).profile(order))

    def note_fitting(self, inputs: Inputs, device: Device) -> None:
        amounts = self.whole.sized(*self.whole.find(inputs), device).amounts
        self._fitting = [*self._fitting[-_MOST_SIZES:], (amounts.graph, amounts.sizes)]

    def note_too_much(self, nbytes: float) -> None:
        """From now on, only what is estimated to need less will do."""
        self.most_bytes, self._fitting = min(self.most_bytes, nbytes), []

    # Cut.

    def bytes_to_prepare(self, inputs: Inputs) -> int:
        """What the host needs for a new cut: for planning it, and for TensorFlow's kernels."""
        return BYTES_TO_CUT_AN_OP * (_OPS_OF_ANY_CUT + len(self.whole.find(inputs)[0].tasks))

    def _room(self, reading: Reading, reserved: float) -> Room:
        room = reading.room(reserved)
        return room._replace(device=min(room.device, self.most_bytes))

    def known_choice(self, inputs: Inputs, reading: Reading) -> Choice | None:
        """The fastest of the existing cuts that fits. A new one takes long to prepare."""
        found = self._known_choices(inputs, reading.device, self._room(reading, 0))
        return min(found, key=lambda choice: choice.fit.usage.secs, default=None)

    def search(self, inputs: Inputs, reading: Reading, reserved: float) -> Found:
        """Finds the fastest way to fit, with `reserved` bytes set aside. It raises DoesNotFit."""
        with planning.without_garbage_collection():
            return self._search(inputs, reading.device, self._room(reading, reserved))

    def new_choice(self, inputs: Inputs, reading: Reading, reserved: float) -> Choice:
        graphs, sized, fit = self.search(inputs, reading, reserved)
        self._cuts.append(Cut(graphs, fit, sized.amounts))
        return Choice(self._cuts[-1], fit, sized.given)

    def _known_choices(self, inputs: Inputs, device: Device, room: Room) -> Iterator[Choice]:
        for cut in self._cuts:
            graph = cut.fit.graph
            given = graph.plan.sizes_in(inputs)
            if given is None or (graph.has_parts and not self.may_use_rules):
                continue
            key = tuple(given[symbol] for symbol in cut.symbols)
            fit = cut.by_sizes.get(key)
            if fit is None or not fit.usage.is_within(room):
                amounts = cut.graphs.sized(graph, given, device).amounts
                fit = search.with_fewest_parts(cut.fit, amounts, room)
            if fit is not None:
                cut.by_sizes[key] = fit
                yield Choice(cut, fit, given)

    def _searches(
        self, forms: Sequence[Graphs], inputs: Inputs, device: Device, reasons: list[str]
    ) -> Iterator[_Candidate]:
        for graphs in forms:
            try:
                sized = graphs.sized(*graphs.find(inputs), device)
                has_parts = sized.amounts.graph.has_parts
                if has_parts and not self.may_use_rules:
                    continue
                has_rows = has_parts and search.most_parts(sized.amounts, self._workers) > 0
                workers = self._workers if has_rows or self._has_shares else 1
                yield _Candidate(graphs, sized, Search(sized.amounts, workers))
            except NoRows:
                continue
            except Unsplittable as error:
                reasons.append(str(error))

    def _search(self, inputs: Inputs, device: Device, room: Room) -> Found:
        reasons: list[str] = []
        tried: list[_Candidate] = []
        has_loops = any(node.scope.frames for node in self.whole.step.order)
        families = [self._usual]
        if has_loops:
            families.append(self._with_loops)
        for forms in families:
            best = _fastest(self._searches(forms, inputs, device, reasons), room, tried)
            if best is not None:
                return best
        held = sum(variables.bytes_held_by(each.op) for each in self.whole.step.variables)
        enough = room._replace(device=4 * (self.whole_bytes(inputs, device) + held) + (1 << 30))
        smallest = None
        for graphs, sized, each in tried:
            fit = each.smallest(enough)
            if fit is not None:
                smallest = Found(graphs, sized, fit)
                enough = enough._replace(device=_WORTH_ANOTHER_FORM * fit.usage.device)
        if smallest is None:
            raise DoesNotFit(None, reasons[0] if reasons else "its loops keep too much state")
        if not smallest.fit.usage.is_within(room):
            raise DoesNotFit((smallest.fit, smallest.sized.amounts), "")
        return smallest

    def with_other_parts(self, choice: Choice, device: Device, room: Room) -> Choice | None:
        """A choice with the same graph and another number of parts, to compare with."""
        cut, fit, given = choice
        amounts = cut.graphs.sized(fit.graph, given, device).amounts
        if fit.parts < search.most_parts(amounts, fit.workers):
            usage = segments.usage_of(fit.segments, Footprint(amounts, fit.workers, fit.parts + 1))
            if usage.device <= max(room.device, fit.usage.device):
                return Choice(cut, fit._replace(parts=fit.parts + 1, usage=usage), given)
        fewer = Search(amounts, fit.workers)
        fewer.counts = [count for count in fewer.counts if count < fit.parts][-1:]
        other = fewer.fastest(room) if fewer.counts else None
        return None if other is None else Choice(Cut(cut.graphs, other, amounts), other, given)
