"""Writes the NodeDefs of each segment of a step that is cut to fit in memory."""

from __future__ import annotations

import functools
from typing import ContextManager, Sequence

from graphsync.compat import tf
from graphsync.partition import definitions, layouts
from graphsync.partition import plan as planning
from graphsync.partition.layouts import ON_CHIEF, REPLICATED, Layout, Partial, Share
from graphsync.partition.lowering.calls import Mode
from graphsync.partition.lowering.crossing import SAMPLED_ELEMENTS, Crossing, Keep, Read, Slot
from graphsync.partition.lowering.lowered import SHARE, Call, Lowered, Purpose
from graphsync.partition.lowering.numbers import Measure
from graphsync.partition.lowering.split import Lowering
from graphsync.partition.lowering.writer import Who, Writer, node_of
from graphsync.partition.memory import tasks
from graphsync.partition.memory.footprint import Amounts, Footprint
from graphsync.partition.memory.search import Fit
from graphsync.partition.memory.segments import Segment
from graphsync.partition.memory.tasks import (
    Combine,
    Contribute,
    Fetch,
    KnownShape,
    Storage,
    Task,
    Value,
)
from graphsync.partition.program import Compute, Relayout
from graphsync.partition.rules.op import Fact
from graphsync.partition.rules.worker import Ref
from graphsync.partition.step import nodes, scopes
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out, Scope

_HOST = "/device:CPU:0"  # Kept tensors wait there.
_WINDOWS = 16  # TensorFlow may run ahead by this fraction of a segment's peak.
_LEAST_WINDOW_BYTES = 1 << 20


def lower(fit: Fit, amounts: Amounts) -> list[Lowered]:
    footprint = Footprint(amounts, fit.workers, fit.parts)
    totals: dict[Value, Ref] = {}
    with planning.without_garbage_collection():
        return [_Segment(fit, each, footprint, totals).lowered() for each in fit.segments]


class _Segment(Lowering):
    """Writes one segment, which is fed what earlier ones have kept."""

    def __init__(
        self, fit: Fit, segment: Segment, footprint: Footprint, totals: dict[Value, Ref]
    ) -> None:
        """All the segments of a step share `totals`, the handles of the variables for its sums."""
        plan, writer = fit.graph.plan, Writer(planning.new_prefix(), is_alone=fit.workers == 1)
        self._is_first = writer.placeholder(tf.bool, [])
        super().__init__(plan.program, plan.schedule, writer, Mode.KEEP, is_first=self._is_first)
        self._segment, self._footprint, self._totals = segment, footprint, totals
        self._unread = set(segment.reads)
        self._reads: list[Read] = []
        self._keeps: list[Keep] = []
        self._given: dict[Value, list[Ref]] = {}  # What the parts have contributed, as it is read.
        self._ends: dict[Task, tuple[str, Scope]] = {}  # The node that is done when the task is.
        self._fetches: list[str] = []
        self._targets: list[str] = []
        self._task = segment.tasks[0]  # That which is being written.
        self._window_waits: list[str] = []

    def lowered(self) -> Lowered:
        segment, windows = self._segment, _Windows(self._writer, self._footprint, self._segment)
        for place, task in enumerate(segment.tasks):
            if task.is_late and not self._gate:
                self._add_gate_after(segment.tasks[:place])
            for value in sorted(self._unread.intersection(task.inputs), key=lambda v: v.number):
                self._read(value)
            self._task = task
            self._window_waits = windows.waits_of(task, self._ends)
            self._add_task(task)
            if task.is_required and task in self._ends:
                self._targets.append(self._ends[task][0])
        for value in segment.keeps:
            if value.storage is Storage.KEPT and not _is_contribution(value):
                tensor = self._tensors[value.tensor, value.layout]
                self._keep(Slot(value.number), tensor, value)
        crossing = Crossing(self._is_first.name, self._reads, self._keeps, segment.is_per_part)
        return self.finish(self._fetches, self._targets)._replace(crossing=crossing)

    def _add_task(self, task: Task) -> None:
        for work in task.work:
            if isinstance(work, Fetch):
                self._fetches = list(map(self._fetched, work.tensors))
            elif isinstance(work, KnownShape):
                self._add_known_shape(work.node)
            elif isinstance(work, Contribute):
                self._contribute(task, work.relayout)
            elif isinstance(work, Combine):
                self._combine(task, work.relayout)
            elif isinstance(work, Relayout) and self._window_waits:
                self._gather_in_its_window(work)
            else:
                self.add(work)
                if isinstance(work, Compute) and not work.node.scope.frames:
                    self._ends[task] = self._names[work.node], work.node.scope
                    if task.is_loop and task.is_required:
                        self._targets.append(self._names[work.node])

    def _gather_in_its_window(self, gathering: Relayout) -> None:
        """Has a gathering wait for its turn, or every variable would be gathered at the start."""
        key = gathering.tensor, gathering.source
        with self._placed_with(gathering.tensor):
            held = self._writer.op("Identity", self._tensors[key], after=self._window_waits)
            whole = self._relayouts.convert(
                held, self._facts.of(key[0]), *gathering[1:], scopes.scope_of(key[0])
            )
        self._tensors[gathering.tensor, gathering.target] = whole

    def _fetched(self, tensor: Out) -> str:
        with self._writer.placed(()):
            return self._writer.op("Identity", self._tensors[tensor, ON_CHIEF], who=Who.CHIEF).name

    # Order and conditions.

    def _predicate(self, predicate: Out) -> Ref:
        return self._predicates.get(predicate) or self._tensors[predicate, REPLICATED]

    def _pivot(self, predicate: Out, way: int) -> str:
        """A node that runs only if the predicate has that value."""
        writer, flag = self._writer, self._tensors[predicate, REPLICATED]

        def make() -> Ref:
            return writer.op("Identity", writer.outputs("Switch", flag, flag)[way])

        with writer.placed(()):
            return writer.outside(("pivot", predicate, way), make).name

    def _pivots(self, scope: Scope) -> list[str]:
        return [self._pivot(*condition) for condition in tasks.outer_conditions(scope)]

    def _after(self, node: Node) -> list[str]:
        """What the node waits for.

        One that has run in an earlier segment passes on its condition.
        """
        found = super()._after(node) + self._window_waits
        is_entry = node.type in nodes.ENTERS and len(node.scope.frames) == 1
        if is_entry or not self._task.is_loop:
            scope = scopes.scope_of(node.inputs[0]) if is_entry else node.scope
            for earlier in filter(self._ends.__contains__, self._task.after):
                found += self._waiting.for_node(*self._ends[earlier], scope)
        for control in node.controls:
            if control not in self._names and control in self._facts.nodes:
                found += self._pivots(control.scope)
        return list(dict.fromkeys(found))

    def _watch(self, node: Node, flag: Ref) -> Ref:
        """Has the chief note the branch. It needs no guard, as it can stop between two segments."""
        predicate = scopes.predicate_of(node)
        is_noted = predicate in self._schedule.watched and not node.scope.frames
        if is_noted and flag not in self._watched:
            self._watched[flag] = flag
            note = self._calls.add(Call(Purpose.BRANCH, name=predicate.name), [flag])
            self._writer.act("NoOp", name=note, who=Who.EXECUTORS)
            self._targets.append(note)
        return flag

    def _add_gate_after(self, earlier: Sequence[Task]) -> None:
        """Holds the writes back until every worker has had the memory for the `earlier` work."""
        writer = self._writer
        with writer.placed(()):
            awaited = [self._ends[task] for task in _last_of(earlier, self._ends)]
            done = writer.op("Identity", 0, after=self._waits(awaited))
            (done,) = writer.collective("sum", [done])
            self._gate = self._calls.add(Call(Purpose.COMMIT), after=[done.name])
            writer.act("NoOp", name=self._gate, who=Who.EXECUTORS, after=[done.name])

    def _add_known_shape(self, node: Node) -> None:
        with self._writer.placed(()):
            for output, fact in zip(node.outputs, self._facts.nodes[node].outputs):
                make = functools.partial(self._sizes_as_tensor, fact, output.dtype)
                shape = self._writer.outside(("shape", fact, output.dtype), make)
                self._tensors[output, REPLICATED] = self._only_in(node.scope, shape)

    def _sizes_as_tensor(self, fact: Fact, dtype: tf.DType) -> Ref:
        writer, value = self._writer, fact.value or ()
        if all(isinstance(size, int) for size in value):
            return writer.constant(list(value) if fact.dims else value[0], dtype)
        numbers = [self._numbers.get(Measure.TOTAL, size) for size in value]
        return writer.cast(writer.op("Pack", *numbers) if fact.dims else numbers[0], dtype)

    def _only_in(self, scope: Scope, tensor: Ref, who: Who = Who.ALL) -> Ref:
        """The tensor, dead unless the conditions of the scope hold."""
        pivots = self._pivots(scope)
        if not pivots:
            return tensor
        op_type = "RefIdentity" if definitions.is_ref(tensor.dtype) else "Identity"
        result = self._writer.op(op_type, tensor, who=who, after=pivots)
        if who is Who.CHIEF:
            self._writer.op("Identity", 0, name=result.name, who=Who.EXECUTORS, after=pivots)
        return result

    # Values that cross between segments.

    def _read(self, value: Value) -> None:
        self._unread.remove(value)
        tensor, scope = value.tensor, scopes.scope_of(value.tensor)
        with self._writer.placed(()):
            if _is_contribution(value):
                self._given[value] = self._read_contributions(value, scope)
            elif value.storage is Storage.VARIABLE:
                variable = self._step.handles.variable_of(tensor)
                assert variable is not None
                if isinstance(value.layout, Share):
                    self._in_shares[variable], name = value.layout, SHARE + variable.name
                else:
                    self._shared.append(variable)
                    name = variable.name
                own = Ref(name, variable.dtypes[0])
                self._tensors[tensor, value.layout] = self._only_in(scope, own)
            else:
                fed = self._feed_slot(Slot(value.number), tensor.dtype, value)
                self._tensors[tensor, value.layout] = fed

    def _feed_slot(self, slot: Slot, dtype: tf.DType, value: Value, reduction: str = "") -> Ref:
        writer, is_on_chief = self._writer, value.layout is ON_CHIEF
        who = Who.CHIEF if is_on_chief else Who.ALL
        fed = writer.placeholder(dtype if _is_contribution(value) else tf.string, None, who)
        is_last = value in self._segment.frees
        self._reads.append(Read(slot, fed.name, reduction, is_last, is_on_chief))
        if not _is_contribution(value):
            with writer.placed((), _HOST):
                fed = writer.op("GetSessionTensor", fed, who=who, dtype=dtype)
        if is_on_chief:
            writer.op("Identity", 0, name=fed.name, who=Who.EXECUTORS)
        result = self._only_in(scopes.scope_of(value.tensor), fed, who)
        if is_on_chief:
            self._zeros.add(result.name)
        return result

    def _keep(self, slot: Slot, tensor: Ref, value: Value, compared_as: str = "") -> None:
        """Has the segment fetch a tensor or its handle. An empty one stands in for a dead one."""
        writer, is_sample = self._writer, value.storage is Storage.TOTAL
        is_on_chief = value.layout is ON_CHIEF or is_sample
        who = Who.CHIEF if is_on_chief else Who.ALL
        with writer.placed(()):
            ways = [tensor]
            for predicate, way in tasks.outer_conditions(scopes.scope_of(value.tensor)):
                empty, pivot = writer.constant([], tensor.dtype), self._pivot(predicate, 1 - way)
                ways.append(writer.op("Identity", empty, who=who, after=[pivot]))
            # It may be a tensor that is fed, and TensorFlow would not fetch that.
            tensor = writer.op("Merge" if len(ways) > 1 else "Identity", *ways, who=who)
        if not _is_contribution(value):
            with writer.placed((), _HOST):
                tensor = writer.op("GetSessionHandle", tensor, who=who)
        self._keeps.append(Keep(slot, tensor.name, is_on_chief, compared_as, is_sample))

    # Collectives.

    def _placed_with(self, tensor: Out) -> ContextManager[None]:
        return self._writer.placed((), tensor.node.definition.device, tensor.node.colocation)

    def _contribute(self, task: Task, relayout: Relayout) -> None:
        (value,), (tensor, source, target) = task.outputs, relayout
        with self._placed_with(tensor):
            own = self._tensors[tensor, source]
            if isinstance(target, Share):  # A worker has no room for the whole total.
                given = [self._shares.scatter(own, target, scopes.scope_of(tensor))]
            else:
                given = self._relayouts.outgoing(own, self._facts.of(tensor), source)
            if value.storage is Storage.TOTAL:
                done = self._add_to_total(value, given[0])
                self._keep(Slot(value.number), self._sample_of(given[0]), value, "sum")
            else:
                done = node_of(given[0].name)
                is_compared = tensor.dtype.is_floating and source != layouts.JOIN
                compared_as = _reduction_of(source) if is_compared else ""
                self._keep(Slot(value.number), given[0], value, compared_as)
                for shape in given[1:]:
                    self._keep(Slot(value.number, 1), shape, value)
            self._ends[task] = done, scopes.scope_of(tensor)

    def _add_to_total(self, value: Value, term: Ref) -> str:
        writer = self._writer
        handle = self._totals[value] = Ref(writer.name("VarHandleOp"), tf.resource)
        # Every cut of the step then finds the same memory, even if a run was given up.
        kind = "share" if isinstance(value.layout, Share) else "whole"
        name = f"graphsync_total/{kind}/{value.tensor.name}"
        attrs = {"dtype": term.dtype.base_dtype, "shared_name": name}
        definition = definitions.define("VarHandleOp", (), **attrs)
        writer.write(definition.changed(shape=tf.TensorShape(None)), handle.name, ())
        later, first = writer.outputs("Switch", term, self._is_first)
        writes = [
            writer.act("AssignVariableOp", handle, first),
            writer.act("AssignAddVariableOp", handle, later),
        ]
        return writer.op("Merge", *(writer.op("Identity", 0, after=[w]) for w in writes)).name

    def _sample_of(self, tensor: Ref) -> Ref:
        """Evenly spaced elements, for the comparison. An odd stride meets every column."""
        writer = self._writer

        def op(op_type: str, *inputs: Ref | int | list[int], **attrs: int) -> Ref:
            return writer.op(op_type, *inputs, who=Who.CHIEF, **attrs)

        flat = op("Reshape", tensor, [-1])
        stride = op("Add", op("Mul", op("FloorDiv", op("Shape", flat), 2 * SAMPLED_ELEMENTS), 2), 1)
        return op("StridedSlice", flat, [0], [0], stride, end_mask=1)

    def _read_contributions(self, value: Value, scope: Scope) -> list[Ref]:
        writer, tensor = self._writer, value.tensor
        if value.storage is Storage.TOTAL:
            with self._placed_with(tensor):
                handle, dtype = self._totals[value], tensor.dtype.base_dtype
                total = writer.op("ReadVariableOp", handle, after=self._pivots(scope), dtype=dtype)
                # The total's memory then belongs to its readers, who may work in place.
                gone = writer.act("DestroyResourceOp", handle, after=[total.name])
                return [writer.op("Identity", total, after=[gone])]
        reductions = [_reduction_of(value.layout), ""]
        return [
            self._feed_slot(Slot(value.number, place), dtype, value, reductions[place])
            for place, dtype in enumerate(
                self._relayouts.outgoing_dtypes(tensor.dtype, value.layout)
            )
        ]

    def _combine(self, task: Task, relayout: Relayout) -> None:
        tensor, source, target = relayout
        scope = scopes.scope_of(tensor)
        with self._placed_with(tensor):
            given, fact = self._given[task.inputs[0]], self._facts.of(tensor)
            result = given[0]
            if not isinstance(target, Share):
                result = self._relayouts.incoming(given, tensor.dtype, fact, source, scope)
            self._tensors[tensor, target] = self._writer.op("Identity", result)
            self._ends[task] = self._tensors[tensor, target].name, scope


def _is_contribution(value: Value) -> bool:
    return isinstance(value.producer.work[0], Contribute)


def _reduction_of(layout: Layout) -> str:
    return layout.reduction if isinstance(layout, Partial) else layouts.JOIN.reduction


def _last_of(done: Sequence[Task], ends: dict[Task, tuple[str, Scope]]) -> list[Task]:
    """The tasks that none of the others is sure to wait for."""
    sure = [task for task in done if task in ends and ends[task][1] is TOP_LEVEL]
    awaited = {value.producer for task in sure for value in task.inputs}
    return [task for task in done if task in ends and not (task in awaited or task.is_free)]


class _Windows:
    """Holds TensorFlow to the order of a segment's tasks, on which the estimate of its peak rests.

    It would otherwise make each mask at the start, and leave the weights' gradients to the end.
    """

    def __init__(self, writer: Writer, footprint: Footprint, segment: Segment) -> None:
        self._writer, self._footprint = writer, footprint
        peak = max(footprint.profile(segment.tasks, segment.keeps))
        self._most = max(_LEAST_WINDOW_BYTES, peak / _WINDOWS)
        self._tasks: list[Task] = []  # Those of the present window.
        self._made = 0.0
        self._start: list[str] = []  # The node that is done when the earlier windows are.
        self._waiting: set[Task] = set()  # Those of its tasks that cannot begin before that.

    def waits_of(self, task: Task, ends: dict[Task, tuple[str, Scope]]) -> list[str]:
        nbytes = sum(map(self._footprint.allocated_for, task.outputs))
        is_plain = bool(task.op_type) and task.op_type not in nodes.FLOW and not task.is_free
        work = task.work[0]
        is_gathering = isinstance(work, Relayout) and isinstance(work.source, Share)
        may_wait = (is_plain or is_gathering) and nbytes > self._most / _WINDOWS
        if may_wait and self._made > self._most:
            self._begin_next(ends)
        self._tasks.append(task)
        self._made += nbytes
        if any(value.producer in self._waiting for value in task.inputs):
            self._waiting.add(task)
        elif may_wait:
            self._waiting.add(task)
            return self._start
        return []

    def _begin_next(self, ends: dict[Task, tuple[str, Scope]]) -> None:
        last = [ends[task] for task in _last_of(self._tasks, ends)]
        names = [name for name, scope in last if scope is TOP_LEVEL]
        with self._writer.placed(()):
            self._start = [self._writer.act("NoOp", after=[*self._start, *names])]
        self._tasks, self._made, self._waiting = [], 0.0, set()
