"""Estimates the bytes of each value and the time of each task, for inputs of certain sizes."""

from __future__ import annotations

import collections
from typing import Collection, Mapping, NamedTuple, Sequence

from graphsync.analysis import op_types
from graphsync.compat import tf
from graphsync.partition import layouts, sizes
from graphsync.partition.layouts import Layout, Partial, Share, Split
from graphsync.partition.memory import tasks
from graphsync.partition.memory.tasks import (
    ALIASES,
    Combine,
    Contribute,
    Storage,
    Task,
    TaskGraph,
    Value,
)
from graphsync.partition.program import Compute, Feed, Relayout
from graphsync.partition.rules.composites import SUM_TO_SHAPE
from graphsync.partition.sizes import Lengths, Size, Symbol
from graphsync.partition.step import nodes, roles
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.roles import Role

# TensorFlow gives these the memory of an input that nothing else needs.
_IN_PLACE = op_types.ELEMENTWISE.union(
    ["BiasAdd", "Select", "Softmax", "LogSoftmax", SUM_TO_SHAPE],
    ["SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"],
)
_NO_MEMORY = frozenset((*ALIASES, *nodes.FLOW, "Const", "ReadVariableOp"))
_MOST_SCRATCH = 32 << 20  # The kernels of a convolution's gradients work on about so much at once.


class Device(NamedTuple):
    """Nominal speeds. They only have to rank the ways of fitting a step."""

    operations_per_sec: float
    bytes_per_sec: float
    wire_bytes_per_sec: float
    # Where kept tensors wait on the host, the speed of getting them there or back.
    host_bytes_per_sec: float | None = None


CPU = Device(5e10, 5e9, 2e9)
GPU = Device(1e13, 5e11, 1e10, 1e10)
_SECS_PER_OP = 3e-6


class _Amount(NamedTuple):
    """Bytes or seconds, by how they are divided."""

    whole: float = 0  # Every part has all of them.
    split: float = 0  # Among the parts of all workers.
    shared: float = 0  # Among the workers.

    def plus(self, amount: float, *used: Layout) -> _Amount:
        """Adds the amount for a tensor in that layout, or for an op that uses those layouts."""
        if any(isinstance(each, Split) or each in (layouts.JOIN, layouts.PRIVATE) for each in used):
            return self._replace(split=self.split + amount)
        if any(isinstance(each, Share) for each in used):
            return self._replace(shared=self.shared + amount)
        return self._replace(whole=self.whole + amount)


class Amounts:
    """The bytes and seconds of one task graph, before its rows are cut."""

    def __init__(self, graph: TaskGraph, given: Mapping[Symbol, int], device: Device) -> None:
        self.graph, self.device = graph, device
        self._facts, self._lengths = graph.plan.program.facts, Lengths(given)
        self.rows = self._lengths.of(self._facts.assumptions.rows)
        self._elements: dict[Out, int] = {}
        for node, own in self._facts.nodes.items():
            for output, fact in zip(node.outputs, own.outputs):
                if fact.dims is not None:
                    self._elements[output] = self._lengths.product(fact.dims)
                elif output.port == 0:
                    self._elements[output] = max(map(self._elements_of, node.inputs), default=1)
        self._turns = self._count_turns()
        self.drawn_bytes = 0  # What the chief draws is kept until the step has ended.
        self.values: dict[Value, _Amount] = {}
        self.scratch: dict[Task, _Amount] = {}
        self.secs: dict[Task, _Amount] = {}
        for task in graph.tasks:
            self._measure(task)
        # The given sizes that matter. A step's number may be fed, and does not.
        self.sizes = {symbol: given[symbol] for symbol in self._lengths.used if symbol in given}

    def _elements_of(self, tensor: Out) -> int:
        return self._elements.get(tensor, 1)

    def bytes_of(self, tensor: Out) -> int:
        dtype = tensor.dtype.base_dtype
        is_opaque = dtype in (tf.resource, tf.variant, tf.string)
        return 0 if is_opaque else self._elements_of(tensor) * dtype.size

    def _root_of(self, tensor: Out) -> Out:
        """The tensor whose memory it shares."""
        while tensor.node.type in ALIASES or tasks.moves_nothing(tensor.node, self._facts):
            tensor = tensor.node.inputs[0]
        return tensor

    def turns_of(self, node: Node) -> int:
        """How often it runs in one step."""
        count = 1
        for frame in node.scope.frames:
            count *= self._turns[frame]
        return count

    def _count_turns(self) -> dict[str, int]:
        """Estimates each loop's turns, by its containers or its condition.

        A gradient's loop may have neither.
        """
        handles = self.graph.plan.program.step.handles
        bounds: dict[str, list[Size]] = collections.defaultdict(list)
        lengths: dict[str, list[Size]] = collections.defaultdict(list)
        for node in self._facts.nodes:
            if node.type == "LoopCond":
                bounds[node.scope.frames[-1]] += self._bounds_in(node.inputs[0].node)
            elif node.role is Role.CONTAINER and node.scope.frames:
                length = self._facts.lengths.get(handles.container_of(node))
                if length is not None:
                    lengths[node.scope.frames[-1]].append(length)
        found = {}
        for frame in bounds:
            counts = [count for count in map(self._lengths.of, bounds[frame]) if count > 0]
            longest = max(map(self._lengths.of, lengths[frame]), default=0)
            found[frame] = longest if longest > 1 else min(counts, default=0)
        usual = max(found.values(), default=0) or sizes.USUAL_SIZE
        return collections.defaultdict(lambda: usual, {f: n for f, n in found.items() if n})

    def _bounds_in(self, condition: Node) -> list[Size]:
        if condition.type in ("LogicalAnd", "Identity"):
            return [each for given in condition.inputs for each in self._bounds_in(given.node)]
        if condition.type in ("Less", "LessEqual"):
            return list(self._facts.of(condition.inputs[1]).value or ())[:1]
        return []

    def _measure(self, task: Task) -> None:
        secs, scratch = _Amount(), _Amount()
        for work in task.work:
            if isinstance(work, Compute):
                node, candidate = work
                turns = self.turns_of(node)
                used = *candidate.inputs, *candidate.outputs
                secs = secs.plus(turns * self._secs_of(node), *used).plus(turns * _SECS_PER_OP)
                scratch = scratch.plus(self._scratch_of(node, task.is_loop), *used)
                if node.type == "MatMul" and candidate.has_share:  # It may copy any operand.
                    for given, layout in zip(node.inputs, candidate.inputs):
                        scratch = scratch.plus(self.bytes_of(given), layout)
                if node.role is Role.DRAW and candidate.outputs[0] is layouts.ON_CHIEF:
                    self.drawn_bytes += turns * sum(map(self.bytes_of, node.outputs))
            elif isinstance(work, Contribute):
                tensor, source, target = work.relayout
                adding = 3 * self.bytes_of(tensor) / self.device.bytes_per_sec
                secs = secs.plus(adding, source)
                if isinstance(target, Share):
                    scratch = scratch.plus(self.bytes_of(tensor), target)
                    scratch = scratch.plus(self.bytes_of(tensor) if target.by_rows else 0)
            elif isinstance(work, Combine) and task.inputs[0].storage is not Storage.TOTAL:
                # NumPy joins the pieces, and TensorFlow copies what it is fed.
                scratch = scratch.plus(2 * self.bytes_of(work.relayout.tensor))
            elif isinstance(work, Relayout) and isinstance(work.source, Share):
                scratch = scratch.plus(self.bytes_of(work.tensor) if work.source.by_rows else 0)
        self.secs[task], self.scratch[task] = secs, scratch
        held: set[Out] = set()
        for value in task.outputs:
            nbytes = self.bytes_of(value.tensor)
            if value.is_container:
                root = self._root_of(value.tensor)
                is_new = root not in held and root.node.type != "ReadVariableOp"
                held.add(root)
                nbytes *= self.turns_of(root.node) if is_new and root.node.scope.frames else 0
            self.values[value] = _Amount().plus(nbytes, value.layout)

    def _does_nothing(self, node: Node) -> bool:
        """Whether it neither allocates nor computes."""
        if node.type in roles.READ_THE_SHAPE:
            return True
        return node.type in _NO_MEMORY or tasks.moves_nothing(node, self._facts)

    def _secs_of(self, node: Node) -> float:
        if self._does_nothing(node) or node.role in (Role.VARIABLE, Role.CONTAINER):
            return 0
        moved = sum(map(self.bytes_of, node.outputs))
        if "Gather" not in node.type and "Scatter" not in node.type:
            moved += sum(map(self.bytes_of, node.inputs))
        factors = self._facts.nodes[node].factors
        operations = self._lengths.of(factors.operations) if factors is not None else 0
        return moved / self.device.bytes_per_sec + operations / self.device.operations_per_sec

    def _scratch_of(self, node: Node, is_in_loop: bool) -> float:
        """What it needs only while it runs. In a loop, that covers its results."""
        if self._does_nothing(node) or node.role is not Role.PLAIN:
            return 0
        results = sum(map(self.bytes_of, node.outputs))
        if is_in_loop:
            return 0 if node.type in _IN_PLACE else results
        if node.type.startswith(("Conv", "DepthwiseConv")):
            return min(_MOST_SCRATCH, max(results, *map(self.bytes_of, node.inputs)))
        return 0


class Footprint:
    """The busiest worker's bytes and seconds, when each of `workers` takes its rows in `parts`."""

    def __init__(self, amounts: Amounts, workers: int, parts: int) -> None:
        self.amounts, self.device = amounts, amounts.device
        self.workers, self.parts = workers, parts
        rows = max(1, amounts.rows)
        self._of_part = -(-rows // (workers * parts)) / rows
        self._of_worker = -(-rows // workers) / rows

    def of_one_part(self, value: Value) -> float:
        return self._for_one_part(self.amounts.values[value])

    def _for_one_part(self, amount: _Amount) -> float:
        return amount.whole + amount.split * self._of_part + amount.shared / self.workers

    def of_all_parts(self, value: Value) -> float:
        if value.storage is Storage.VARIABLE:
            return 0
        if value.producer.is_per_part and value.storage is not Storage.TOTAL:
            return self._for_parts(self.amounts.values[value], self.parts)
        return self.of_one_part(value)

    def _for_parts(self, amount: _Amount, count: int) -> float:
        for_each_part = amount.whole + amount.shared / self.workers
        return count * for_each_part + amount.split * self._of_worker

    def secs(self, task: Task, is_per_part: bool) -> float:
        """The time of a task, for all the parts together."""
        return self._for_parts(self.amounts.secs[task], self.parts if is_per_part else 1)

    def wire_bytes(self, task: Task) -> float:
        """What a worker receives from the others in one run of it, on average over the workers."""
        total = 0.0
        for work in task.work:
            if isinstance(work, Compute):
                total += self._moved_inside(work) if work.candidate.has_share else 0
            elif isinstance(work, Feed):
                fed = _Amount().plus(self.amounts.bytes_of(work.tensor), work.layout)
                total += 0 if work.layout is layouts.ON_CHIEF else self._for_one_part(fed)
            elif isinstance(work, (Relayout, Contribute, Combine)):
                total += self._moved_by(work)
        return total * (self.workers - 1) / self.workers

    def _moved_inside(self, work: Compute) -> float:
        """The bytes of the collectives that an op on a share has of its own."""
        node, candidate = work
        if node.type in op_types.LOOKUPS:
            rows = _Amount().plus(self.amounts.bytes_of(Out(node)), *candidate.outputs)
            return self._for_one_part(rows)
        if node.type == "MatMul" and candidate.outputs[0] is layouts.REPLICATED:
            return 2 * self.amounts.bytes_of(Out(node))
        return 0

    def _moved_by(self, work: Relayout | Contribute | Combine) -> float:
        tensor, source, target = work if isinstance(work, Relayout) else work.relayout
        nbytes = self.amounts.bytes_of(tensor) * self.amounts.turns_of(tensor.node)
        if source is layouts.REPLICATED:
            return 0
        if isinstance(target, Share):  # Each part's term is scattered at once.
            return 0 if isinstance(work, Combine) else nbytes
        if isinstance(work, Contribute):
            return 0
        return 2 * nbytes if isinstance(source, Partial) and source != layouts.JOIN else nbytes

    def allocated_for(self, value: Value) -> float:
        """The new memory that its producer needs for it."""
        task, work = value.producer, value.producer.work[0]
        if task.is_loop or value.is_container:
            return self.of_one_part(value)
        if task.is_alias or task.op_type in ("Const", "ReadVariableOp"):
            return 0
        if isinstance(work, Compute) and work.node.role in (Role.VARIABLE, Role.WRITE):
            return 0
        if isinstance(work, Relayout) and work.source is layouts.ON_CHIEF and self.workers == 1:
            return 0
        return 0 if value.storage is Storage.TOTAL else self.of_one_part(value)

    def profile(self, tasks: Sequence[Task], kept: Collection[Value] = ()) -> list[float]:
        """The bytes that a run of these tasks has allocated while each of them is running.

        A total that it reads counts as its own, for it frees that. What it is fed does not count,
        unless that has to be copied from the host.
        """
        owners: dict[Value, Value] = {}
        ends: dict[Value, int] = {}
        for place, task in enumerate(tasks):
            for value in task.inputs:
                ends[owners.get(value, value)] = place
            for value in task.outputs:
                if task.is_alias or (value.is_container and not task.is_loop):
                    source = next(each for each in task.inputs if _shares(each, value))
                    owners[value] = owners.get(source, source)
        is_on_card = self.device.host_bytes_per_sec is not None
        if not is_on_card:
            ends.update((owners.get(value, value), len(tasks)) for value in kept)
        members = set(tasks)
        held = {
            value: self.of_one_part(value)
            for value in ends
            if value.producer not in members and (is_on_card or value.storage is Storage.TOTAL)
        }
        live, found = sum(held.values()), []
        for place, task in enumerate(tasks):
            used = dict.fromkeys(owners.get(value, value) for value in task.inputs)
            freed = [held.pop(value, 0) for value in used if ends[value] == place]
            made = [0 if v in owners else self.allocated_for(v) for v in task.outputs]
            held.update(zip(task.outputs, made))
            reused = max(made) if made and max(made) in freed and self._is_in_place(task) else 0
            live += sum(made)
            found.append(live - reused + self._for_one_part(self.amounts.scratch[task]))
            live -= sum(freed) + sum(held.pop(v) for v in task.outputs if v not in ends)
        return found

    def _is_in_place(self, task: Task) -> bool:
        work = task.work[0]
        if isinstance(work, Combine):
            return self.workers == 1 or isinstance(work.relayout.target, Share)
        return task.op_type in _IN_PLACE


def _shares(given: Value, result: Value) -> bool:
    """Whether an alias, or the elements of a container, have the memory of this input."""
    return not result.is_container or given.tensor == result.tensor
