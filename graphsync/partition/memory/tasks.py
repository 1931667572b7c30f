"""A program as a graph of tasks, between which it can be cut into segments."""

from __future__ import annotations

import enum
from typing import Iterable, NamedTuple, Sequence, Union

from graphsync.partition import layouts, sizes
from graphsync.partition.definitions import is_fetchable, is_ref
from graphsync.partition.inference import containers
from graphsync.partition.inference.facts import Facts
from graphsync.partition.layouts import ON_CHIEF, REPLICATED, SUM, Layout, Partial, Share, Split
from graphsync.partition.plan import Plan
from graphsync.partition.program import Compute, Feed, Instruction, Relayout
from graphsync.partition.step import nodes, ordering, roles, scopes
from graphsync.partition.step.nodes import Node, Out, Scope, Unsplittable
from graphsync.partition.step.roles import Role

# Their first output shares the memory of their first input.
ALIASES = frozenset(
    (*nodes.SWITCHES, *nodes.ENTERS, *nodes.IDENTITIES, "Reshape", "ExpandDims", "Squeeze")
)


class KnownShape(NamedTuple):
    """Gives a shape from the sizes of the step's inputs, and so does not need its tensor."""

    node: Node


class Contribute(NamedTuple):
    """The first half of a collective: one part gives its term, or its rows."""

    relayout: Relayout


class Combine(NamedTuple):
    """The second half: what the parts have given is combined, and then what the workers have."""

    relayout: Relayout


class Fetch(NamedTuple):
    tensors: Sequence[Out]


Work = Union[Compute, Feed, Relayout, KnownShape, Contribute, Combine, Fetch]


class Storage(enum.Enum):
    """How a value gets from the segment that makes it to a later one."""

    KEPT = "it is fetched and fed, unless it is computed again"
    NONE = "it is always computed again, as that costs nothing or it cannot be fetched"
    TOTAL = "the parts add it up in a variable"
    VARIABLE = "it is one of the script's variables, as a write has handed it on"


class Value:
    """A tensor in one layout, what the parts contribute to one, or the elements of a container."""

    __slots__ = ("is_container", "layout", "number", "producer", "readers", "storage", "tensor")

    def __init__(self, number: int, tensor: Out, layout: Layout, producer: Task) -> None:
        self.number, self.tensor, self.layout, self.producer = number, tensor, layout, producer
        self.readers: list[Task] = []
        self.storage = Storage.KEPT
        self.is_container = False


class Task:
    """One instruction, or a whole loop. It is never cut."""

    __slots__ = (
        "after",
        "inputs",
        "is_alias",
        "is_free",
        "is_late",
        "is_loop",
        "is_per_part",
        "is_required",
        "node",
        "number",
        "outputs",
        "runs_once",
        "work",
    )

    def __init__(self, number: int, node: Node | None, is_loop: bool = False) -> None:
        self.number, self.node, self.is_loop = number, node, is_loop
        self.work: list[Work] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.after: list[Task] = []  # It waits for these, and takes nothing from them.
        self.is_alias = False  # Its outputs share the memory of its first input.
        self.is_per_part = False
        self.runs_once = False  # It has state, or its inputs are gone once it has run.
        self.is_required = False  # It runs even if nothing takes its outputs.
        self.is_free = False  # It needs only constants, feeds and sizes, and does next to nothing.
        self.is_late = False  # See `Schedule.late`.

    def __repr__(self) -> str:
        return f"<Task {self.number} {type(self.work[0]).__name__} {self.node}>"

    @property
    def sources(self) -> list[Task]:
        return [value.producer for value in self.inputs] + self.after

    @property
    def nodes(self) -> list[Node]:
        return [work.node for work in self.work if isinstance(work, Compute)]

    @property
    def op_type(self) -> str:
        """The type of the task's node, if it does nothing but run that."""
        first = self.work[0]
        return first.node.type if isinstance(first, Compute) and not self.is_loop else ""


class TaskGraph(NamedTuple):
    plan: Plan
    tasks: Sequence[Task]  # Each after its sources. The last one has the fetches.
    has_parts: bool


def build(plan: Plan) -> TaskGraph:
    """The task graph with every op and every edge that TensorFlow would run.

    pruning.py leaves some out.
    """
    builder = _Builder(plan)
    for instruction in plan.program.instructions:
        builder.add(instruction)
    return TaskGraph(plan, builder.finish(), has_parts=False)


def loops_to_keep_whole(plan: Plan) -> set[str]:
    """The outermost loops that are split, though their parts could not run one after another."""
    split, tied = set(), set()
    for instruction in plan.program.instructions:
        loop = _loop_of(instruction)
        if loop is not None:
            if is_split(instruction):
                split.add(loop)
            if _joins_parts(instruction) or _changes_state(instruction):
                tied.add(loop)
    return split & tied


def moves_nothing(node: Node, facts: Facts) -> bool:
    """Whether it is a transposition that keeps the order of the axes, as `tensordot` builds."""
    if node.type != "Transpose":
        return False
    order = facts.of(node.inputs[1]).value
    return order is not None and order == tuple(range(len(order)))


def outer_conditions(scope: Scope) -> list[tuple[Out, int]]:
    """The predicates of the conds that lie outside all loops, each with its way."""
    found = []
    for predicate, way in scope.conditions:
        if not predicate.node.scope.frames:
            if way is None:
                raise Unsplittable("it has Switches and Merges that make no cond", predicate.node)
            found.append((predicate, way))
    return sorted(found, key=lambda each: (len(each[0].node.scope.conditions), each[0].name))


def _node_of(instruction: Instruction) -> Node:
    return instruction.node if isinstance(instruction, Compute) else instruction.tensor.node


def _loop_of(instruction: Instruction) -> str | None:
    if isinstance(instruction, Compute):
        frames = ordering.frames_of_member(instruction.node)
    else:
        frames = instruction.tensor.node.scope.frames
    return frames[0] if frames else None


def is_split(work: Work) -> bool:
    """Whether the work differs from part to part."""
    if isinstance(work, Compute):
        used = [*work.candidate.inputs, *work.candidate.outputs]
    elif isinstance(work, Relayout):
        used = [work.source, work.target]
    elif isinstance(work, Feed):
        used = [work.layout]
    else:
        return isinstance(work, Contribute)
    return any(isinstance(layout, (Split, Partial)) for layout in used)


def _joins_parts(instruction: Instruction) -> bool:
    return isinstance(instruction, Relayout) and isinstance(instruction.source, (Split, Partial))


def _changes_state(instruction: Instruction) -> bool:
    """Whether an op in a loop changes any state.

    The results of draws and of Python functions are kept for each turn.
    """
    if not isinstance(instruction, Compute):
        return False
    node = instruction.node
    if node.role is Role.EFFECT:
        return node.type not in roles.PYTHON_CALLS
    return node.role is Role.WRITE or node.type.startswith("Print")


class _Builder:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._step, self._facts = plan, plan.program.step, plan.program.facts
        self._tasks: list[Task] = []
        self._loops: dict[str, Task] = {}
        self._task_of: dict[Node, Task] = {}
        self._values: dict[tuple[Out, Layout], Value] = {}
        self._value_count = 0
        self._elements: dict[Out, list[Value]] = {}  # By container: what each task has put in.
        self._tokens: set[Value] = set()  # Scalars that only order the ops of a container.
        early = plan.schedule.early
        # A read cannot be repeated once its variable has changed.
        self._read_early = {each for node in early for each in self._step.after.get(node, ())}

    def add(self, instruction: Instruction) -> None:
        loop, node = _loop_of(instruction), _node_of(instruction)
        if loop is not None:
            if loop not in self._loops:
                self._loops[loop] = self._new_task(node, is_loop=True)
            self._add_to_loop(self._loops[loop], instruction)
        elif isinstance(instruction, Compute):
            if node.type != nodes.INPUT:  # A Feed follows.
                self._add_compute(self._new_task(node), instruction)
        elif isinstance(instruction, Feed):
            task = self._new_task(node)
            task.work, task.is_free = [instruction], True
            self._give(task, *instruction).storage = Storage.NONE
        elif _joins_parts(instruction):
            self._add_collective(instruction)
        else:
            self._add_relayout(self._new_task(node), instruction)

    def finish(self) -> list[Task]:
        task = self._new_task(None)
        task.work, task.is_late = [Fetch(self._plan.program.fetches)], True
        for tensor in self._plan.program.fetches:
            self._take(task, tensor, ON_CHIEF)
        task.runs_once = True
        for task in self._tasks:
            task.inputs = list(dict.fromkeys(task.inputs))
            task.after = [each for each in dict.fromkeys(task.after) if each is not task]
            for value in task.inputs:
                value.readers.append(task)
                if value.producer.runs_once and value.storage is Storage.NONE:
                    self._store_somehow(value)
        return self._tasks

    def _store_somehow(self, value: Value) -> None:
        tensor = value.tensor
        if value.is_container:
            return
        if self._step.handles.variable_of(tensor) is not None:
            value.storage = Storage.VARIABLE
        elif is_fetchable(tensor.dtype) and not is_ref(tensor.dtype):
            value.storage = Storage.KEPT

    def _new_task(self, node: Node | None, is_loop: bool = False) -> Task:
        task = Task(len(self._tasks), node, is_loop)
        task.is_late = node in self._plan.schedule.late
        self._tasks.append(task)
        return task

    def _new_value(self, task: Task, tensor: Out, layout: Layout) -> Value:
        value = Value(self._value_count, tensor, layout, task)
        self._value_count += 1
        task.outputs.append(value)
        return value

    def _give(self, task: Task, tensor: Out, layout: Layout) -> Value:
        value = self._values[tensor, layout] = self._new_value(task, tensor, layout)
        if not is_fetchable(tensor.dtype) or is_ref(tensor.dtype) or layout == layouts.PRIVATE:
            value.storage = Storage.NONE
        return value

    def _take(self, task: Task, tensor: Out, layout: Layout) -> None:
        value = self._values.get((tensor, layout))
        if value is not None and value.producer is not task:
            task.inputs.append(value)

    def _take_predicates(self, task: Task, found: Iterable[Scope]) -> None:
        """Adds the scopes' predicates to its inputs. They tell whether a fed tensor is alive."""
        for scope in found:
            for predicate, _ in outer_conditions(scope):
                if (predicate, REPLICATED) not in self._values:
                    raise Unsplittable("a cond has a predicate that cannot be kept", predicate.node)
                self._take(task, predicate, REPLICATED)

    def _take_inputs(self, task: Task, compute: Compute) -> None:
        node, candidate = compute
        taken = [
            pair for pair in zip(node.inputs, candidate.inputs) if self._facts.is_taken(pair[0])
        ]
        for tensor, layout in taken:
            self._take(task, tensor, layout)
        if node.role is Role.CONTAINER:
            self._use_container(task, node, candidate.inputs)
        waited = [
            n for n in [*node.controls, *self._step.after.get(node, ())] if n in self._task_of
        ]
        task.after += map(self._task_of.__getitem__, waited)
        merged = [scopes.scope_of(tensor) for tensor, _ in taken if node.type in nodes.MERGES]
        self._take_predicates(task, [node.scope, *merged, *(each.scope for each in waited)])

    def _use_container(self, task: Task, node: Node, given: Sequence[Layout]) -> None:
        """Makes the task need all that have written to its container, which lasts for one run."""
        written = self._elements.setdefault(self._step.handles.container_of(node), [])
        task.inputs += [value for value in written if value.producer is not task]
        ports = containers.ports_of(node)
        if ports is not None and ports.written is not None:
            value = self._new_value(task, node.inputs[ports.written], given[ports.written])
            value.is_container, value.storage = True, Storage.NONE
            written.append(value)

    def _add_compute(self, task: Task, compute: Compute) -> None:
        node, candidate = compute
        self._task_of[node] = task
        if self._is_known_shape(node):
            task.work = [KnownShape(node)]
            self._take_predicates(task, [node.scope])
        else:
            task.work = [compute]
            self._take_inputs(task, compute)
        given = [
            self._give(task, tensor, layout)
            for tensor, layout in zip(node.outputs, candidate.outputs)
            if self._facts.is_taken(tensor)
        ]
        task.is_alias = node.type in ALIASES or moves_nothing(node, self._facts)
        task.runs_once = self._runs_once(compute)
        task.is_alias &= not task.runs_once
        task.is_free = self._is_free(task, node)
        passes_token = node.type in (*nodes.FLOW, *nodes.IDENTITIES, "AddN")
        if node.role is Role.CONTAINER:
            ports = containers.ports_of(node)
            self._tokens.update(v for v in given if ports is None or v.tensor.port != ports.read)
        elif passes_token and not self._tokens.isdisjoint(task.inputs):
            self._tokens.update(given)
        for value in given:
            if task.is_alias or task.is_free or value in self._tokens:
                value.storage = Storage.NONE

    def _is_known_shape(self, node: Node) -> bool:
        if node.type not in roles.READ_THE_SHAPE or node.role is not Role.PLAIN:
            return False
        values = [fact.value for fact in self._facts.nodes[node].outputs]
        return all(value is not None and all(map(_is_computable, value)) for value in values)

    def _runs_once(self, compute: Compute) -> bool:
        node = compute.node
        if node.role in (Role.WRITE, Role.EFFECT):
            return True
        if node.role is Role.DRAW:  # The others are made from a generator's state, which is fed.
            return compute.candidate.outputs[0] is ON_CHIEF
        if node.role is Role.ON_CHIEF:
            return roles.has_state(node) and not roles.is_handle(node)
        is_whole = not is_split(compute)
        return is_whole and node in self._read_early and node.type not in ALIASES

    def _is_free(self, task: Task, node: Node) -> bool:
        if task.runs_once or not all(value.producer.is_free for value in task.inputs):
            return False
        if node.role is Role.VARIABLE or node.type == "Const" or roles.is_handle(node):
            return True
        if task.is_alias or isinstance(task.work[0], KnownShape):
            return True
        of_sizes = all(fact.value is not None for fact in self._facts.nodes[node].outputs)
        return of_sizes and node.role is Role.PLAIN and not self._may_see_a_variable(task)

    def _may_see_a_variable(self, task: Task) -> bool:
        for value in task.inputs:
            while value.producer.is_alias:
                value = value.producer.inputs[0]
            if value.tensor.node.role is Role.VARIABLE:
                return True
        return False

    def _add_to_loop(self, task: Task, instruction: Instruction) -> None:
        task.work.append(instruction)
        if not isinstance(instruction, Compute):
            return
        node, candidate = instruction
        self._task_of[node] = task
        self._take_inputs(task, instruction)
        task.runs_once |= _changes_state(instruction)
        if node.type in nodes.EXITS and not node.scope.frames:
            value = self._give(task, Out(node), candidate.outputs[0])
            is_scalar = not self._facts.of(value.tensor).dims
            if is_scalar and any(each.is_container for each in [*task.inputs, *task.outputs]):
                # It may be a flow, or the count for a gradient's loop.
                value.storage = Storage.NONE
                self._tokens.add(value)

    def _add_relayout(self, task: Task, relayout: Relayout) -> None:
        """Adds a change of layout that needs no other part: a broadcast, a gathering or a slice."""
        tensor, source, target = relayout
        task.work, task.is_alias = [relayout], target is ON_CHIEF
        self._take(task, tensor, source)
        self._take_predicates(task, [scopes.scope_of(tensor)])
        self._give(task, tensor, target).storage = Storage.NONE
        is_from_free = all(value.producer.is_free for value in task.inputs)
        task.is_free = is_from_free and not isinstance(source, Share)

    def _add_collective(self, relayout: Relayout) -> None:
        tensor, source, target = relayout
        first, second = self._new_task(tensor.node), self._new_task(tensor.node)
        first.work, second.work = [Contribute(relayout)], [Combine(relayout)]
        self._take(first, tensor, source)
        given = self._new_value(first, tensor, target if isinstance(target, Share) else source)
        if source == SUM and tensor.dtype.is_floating:
            given.storage = Storage.TOTAL
        second.inputs.append(given)
        self._give(second, tensor, target)
        for task in (first, second):
            self._take_predicates(task, [scopes.scope_of(tensor)])
            task.runs_once = True


def _is_computable(size: sizes.Size) -> bool:
    return all(symbol.is_given for symbol in sizes.symbols_of(size))
