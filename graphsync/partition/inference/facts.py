"""Proves what it can about the sizes of a step's tensors, and the values of those that hold sizes.

No two sizes are taken to be equal. What a cond, a loop or a container may change gets a new name.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Hashable, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync.compat import tf
from graphsync.partition import rules, sizes
from graphsync.partition.inference import containers, guesses, values
from graphsync.partition.inference.assumptions import Assumptions
from graphsync.partition.rules.op import Fact, Op
from graphsync.partition.rules.table import Factors, Merged, Sizes, entries
from graphsync.partition.sizes import Guess, Lengths, Size, Symbol
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Step

_NOTHING = Fact()
_OPAQUE = (tf.resource, tf.variant)


class NodeFacts:
    """What is proven about one node. Nodes that are alike in all of it share one of these."""

    __slots__ = ("factors", "inputs", "outputs")

    def __init__(
        self, inputs: Sequence[Fact], outputs: Sequence[Fact], factors: Factors | None = None
    ) -> None:
        self.inputs, self.outputs, self.factors = inputs, outputs, factors


class Facts(NamedTuple):
    assumptions: Assumptions
    nodes: Mapping[Node, NodeFacts]  # It lacks those in a branch that the sizes rule out.
    untaken: frozenset[Out]  # The outputs of Switches that lead to such a branch.
    ranks: Mapping[Out, int]  # Of each container's elements, where all have the same.
    lengths: Mapping[Out, Size]  # The number of each container's elements, where an op tells it.

    def of(self, tensor: Out) -> Fact:
        return self.nodes[tensor.node].outputs[tensor.port]

    def is_taken(self, tensor: Out) -> bool:
        return tensor.node in self.nodes and tensor not in self.untaken


def infer(step: Step, assumptions: Assumptions) -> Facts:
    inference = _Inference(step, assumptions)
    while inference.visit_all():
        pass
    untaken = frozenset(inference.untaken)
    return Facts(assumptions, inference.found, untaken, inference.ranks(), inference.lengths)


def label_sizes(op: Op, factors: Factors) -> dict[Hashable, Size]:
    """The length of each label that is a whole axis of some input."""
    found: dict[Hashable, Size] = {}
    join = sizes.broadcast if factors.broadcasts else sizes.most_telling
    for axes, given in zip(factors.inputs, op.inputs):
        pairs: Any = ()
        if isinstance(axes, Sizes):
            pairs = zip(entries(axes.axes), given.value or ())
        elif isinstance(axes, Sequence):
            pairs = zip(entries(axes), given.dims or ())
        for label, size in pairs:
            if label is not None and not isinstance(label, Merged) and not sizes.may_be(size, -1):
                found[label] = join(found[label], size) if label in found else size
    return found


def _apply_rule(op: Op) -> NodeFacts:
    """What the op's rule proves. Its outputs may still have None for a size or an element."""
    factors, outputs = rules.factors_of(op), values.evaluate(op)
    if outputs is None and op.type == "Const":
        outputs = [Fact(tuple(dim.size for dim in op.attr("value").tensor_shape.dim))]
    elif outputs is None and factors is not None:
        known = label_sizes(op, factors)

        def length(entry: Any) -> Any:
            size = entry.length if isinstance(entry, Merged) else known.get(entry)
            return None if isinstance(size, int) and size < 0 else size

        outputs = [
            Fact(tuple(map(length, entries(axes)))) if isinstance(axes, Sequence) else _NOTHING
            for axes in factors.outputs
        ]
    return NodeFacts(op.inputs, outputs or [_NOTHING] * op.output_count, factors)


def _may_hold_sizes(dims: Sequence[Any], dtype: tf.DType) -> bool:
    if dtype.base_dtype not in values.INTEGERS or len(dims) > 2:
        return False
    return all(isinstance(size, int) for size in dims) and np.prod(dims) <= values.MOST_ELEMENTS


def _is_complete(fact: Fact, dtype: tf.DType) -> bool:
    if fact.dims is None or not all(size is not None and _is_firm(size) for size in fact.dims):
        return False
    return not _may_hold_sizes(fact.dims, dtype) if fact.value is None else None not in fact.value


def _is_firm(size: Size) -> bool:
    """Whether TensorFlow's static shape could add nothing to it."""
    return isinstance(size, int) or any(symbol.is_given for symbol in size.symbols)


class _Join:
    """What holds of all the tensors that meet in one Merge or one container.

    It begins with the first of them. What a later one contradicts is never assumed again.
    """

    def __init__(self) -> None:
        self.fact: Fact | None = None
        self._has_rank = True
        self._varying: dict[tuple[int, int], Size] = {}  # For a length or an element: a factor.

    def meet(self, fact: Fact, is_first: bool) -> bool:
        """Takes in one more tensor, and returns whether less is known than before."""
        before = self._has_rank, dict(self._varying)
        if is_first or self.fact is None:
            self.fact = fact
        ours, theirs = self.fact, fact
        if ours.dims is None or theirs.dims is None or len(ours.dims) != len(theirs.dims):
            self._has_rank = False
        else:
            for field, (first, second) in enumerate(zip(ours, theirs)):
                for place, size in enumerate(first or ()):
                    other = second[place] if second and len(second) == len(first or ()) else None
                    self._compare((field, place), size, other)
        return before != (self._has_rank, self._varying)

    def _compare(self, key: tuple[int, int], size: Size, other: Size | None) -> None:
        if size != other or key in self._varying:
            factor = 1 if other is None else sizes.common_factor(size, other)
            self._varying[key] = sizes.common_factor(self._varying.get(key, 0), factor) or 1

    def forget_turns(self) -> bool:
        """Forgets the sizes of one turn of a loop: a container's element may be from any turn."""
        before = dict(self._varying)
        for field, found in enumerate(self.fact or ()):
            for place, size in enumerate(found or ()):
                if sizes.is_in_loop(size):
                    steady = [sizes.named(s) for s in sizes.symbols_of(size) if not s.is_in_loop]
                    self._compare(
                        (field, place), size, sizes.product([sizes.coefficient_of(size), *steady])
                    )
        return before != self._varying

    def guess(self, field: int, place: int) -> Guess:
        """A guess for the name that `result` asks for: what the first of the tensors had there."""
        assert self.fact is not None
        return guesses.like((self.fact[field] or ())[place], self._varying[field, place])

    def result(self, name: Callable[[int, int], Size]) -> Fact:
        """What holds of all. `name` gives a new size for the field and the place of what varies."""
        if self.fact is None or not self._has_rank:
            return _NOTHING
        fields: list[Any] = [found and list(found) for found in self.fact]
        for (field, place), factor in self._varying.items():
            if fields[field] and place < len(fields[field]):
                fields[field][place] = sizes.times(factor, name(field, place))
        if any(field == 0 for field, _ in self._varying):
            fields[1] = None
        return Fact(*(found and tuple(found) for found in fields))


class _Inference:
    def __init__(self, step: Step, assumptions: Assumptions) -> None:
        self.found: dict[Node, NodeFacts] = {}
        self.untaken: set[Out] = set()
        self.lengths: dict[Out, Size] = {}
        self._step = step
        self._inputs = {step.inputs[name]: fact for name, fact in assumptions.facts.items()}
        self._applied: dict[Any, tuple[NodeFacts, bool]] = {}
        self._symbols: dict[Any, Size] = {}
        self._joins: dict[Any, _Join] = {}  # By a loop's Merge, or by a container.
        self._must_repeat = False

    def visit_all(self) -> bool:
        """One pass over the step. Returns whether it has disproved something that it relied on."""
        self.found, self.untaken, self._must_repeat = {}, set(), False
        self._written: set[Out] = set()
        self._read: dict[Out, Fact | None] = {}  # What each container held when first read.
        found, applied, plain = self.found, self._applied, Role.PLAIN
        for node in self._step.order:
            if node.type in nodes.MERGES:
                self._visit_merge(node)
                continue
            if self.untaken and not self._is_taken(node):
                continue
            given = tuple([found[each.node].outputs[each.port] for each in node.inputs])
            if node.type in nodes.FLOW:
                found[node] = self._visit_flow(node, given)
            elif node.role is not plain and node.role in (Role.VARIABLE, Role.CONTAINER):
                found[node] = self._visit_state(node, given)
            elif node.type == nodes.INPUT:
                found[node] = NodeFacts((), [self._inputs[node]])
            else:
                key = node.definition, given
                if key not in applied:
                    result = _apply_rule(Op(*key))
                    applied[key] = result, all(map(_is_complete, result.outputs, node.dtypes))
                result, is_complete = applied[key]
                found[node] = result if is_complete else self._completed(node, result)
        for container, fact in self._read.items():
            self._must_repeat |= self._joins[container].fact != fact
        return self._must_repeat

    def ranks(self) -> dict[Out, int]:
        found = {each: self._joins[each].result(lambda *_: 1).dims for each in self._written}
        return {container: len(dims) for container, dims in found.items() if dims is not None}

    def _is_taken(self, node: Node) -> bool:
        if any(given.node not in self.found for given in node.inputs):
            return False
        if nodes.is_dead_by_controls(node, lambda control: control not in self.found):
            return False
        return self.untaken.isdisjoint(node.inputs)

    def _symbol(
        self, node: Node, key: tuple[int, ...], least: int | None, guess: Guess | None
    ) -> Size:
        """A name for a size that only this node knows. It is the same in every pass."""
        if (node, key) not in self._symbols:
            symbol = Symbol(f"{node.name}{list(key)}", least, is_in_loop=bool(node.scope.frames))
            self._symbols[node, key] = sizes.named(symbol)
        sizes.symbols_of(self._symbols[node, key])[0].guess = guess
        return self._symbols[node, key]

    def _completed(self, node: Node, result: NodeFacts) -> NodeFacts:
        """Adds what TensorFlow knows of the shapes, and names whatever is still unknown."""
        outputs = []
        for port, (fact, dtype) in enumerate(zip(result.outputs, node.dtypes)):
            if dtype not in _OPAQUE and not _is_complete(fact, dtype):
                fact = self._complete_one(node, port, fact, result.inputs)
            outputs.append(fact)
        return NodeFacts(result.inputs, outputs, result.factors)

    def _complete_one(self, node: Node, port: int, fact: Fact, given: Sequence[Fact]) -> Fact:
        dims: Any = fact.dims
        if port < len(node.tensors) and fact.value is None:
            shape = node.tensors[port].shape
            if shape.ndims is not None and (dims is None or len(dims) == shape.ndims):
                dims = [
                    ours if static is None or (ours is not None and _is_firm(ours)) else static
                    for ours, static in zip(dims or [None] * shape.ndims, shape.as_list())
                ]
        if dims is None and node.type == "Unique":  # One of our own has no static shape.
            dims = [None]
        if dims is None:
            return _NOTHING
        known, dims = dims, list(dims)
        for axis, size in enumerate(known):
            if size is None:
                guess = self._guess_count(node) if axis == 0 else None
                if node.type in guesses.FIND_DISTINCT and port == 0:
                    guess = self._guess_distinct(node, given[0])
                guess = guess or guesses.of_axis(node, given, known, axis)
                dims[axis] = self._symbol(node, (port, 0, axis), 0, guess)
        if fact.value is None and not _may_hold_sizes(dims, node.dtypes[port]):
            return Fact(tuple(dims))
        elements: Any = [None] * int(np.prod(dims)) if fact.value is None else fact.value
        if None in elements and node.dtypes[port] == tf.bool:
            return Fact(tuple(dims))
        guess = self._guess_count(node) or guesses.of_element(given)
        named = [
            self._symbol(node, (port, 1, place), None, guess) if each is None else each
            for place, each in enumerate(elements)
        ]
        return Fact(tuple(dims), tuple(named))

    def _guess_count(self, node: Node) -> Guess | None:
        """A guess of the count, for an op that counts or stacks a container's elements."""
        if node.role is not Role.CONTAINER:
            return None
        ports, container = containers.ports_of(node), self._step.handles.container_of(node)
        is_count = node.type in containers.COUNTS or (ports is not None and ports.is_stacked)
        return (
            guesses.like(self.lengths[container])
            if is_count and container in self.lengths
            else None
        )

    def _guess_distinct(self, node: Node, ids: Fact) -> Guess | None:
        """A guess of how many distinct ids there are: all, up to the rows of their tables."""
        if ids.dims is None:
            return None
        count, lookups = sizes.product(ids.dims), guesses.lookups_of(node.inputs[0], self._step)

        def guess(lengths: Lengths) -> int:
            tables = [self.found[each].inputs[0].dims for each in lookups if each in self.found]
            most = max((lengths.of(dims[0]) for dims in tables if dims), default=math.inf)
            return int(min(lengths.of(count), most))

        return guess

    def _joined(self, node: Node, port: int, join: _Join) -> Fact:
        def name(field: int, place: int) -> Size:
            least = None if field else 0
            return self._symbol(node, (port, field, place), least, join.guess(field, place))

        fact = join.result(name)
        is_vague = fact.value is not None and not all(isinstance(e, int) for e in fact.value)
        return Fact(fact.dims) if is_vague and node.dtypes[port] == tf.bool else fact

    def _visit_flow(self, node: Node, given: Sequence[Fact]) -> NodeFacts:
        if node.type in nodes.NEXTS:
            for merge, _ in self._step.readers[Out(node)]:
                self._must_repeat |= self._joins[merge].meet(Fact(given[0].dims), is_first=False)
        elif node.type in nodes.SWITCHES and not nodes.is_loop_switch(node):
            if given[1].value in ((False,), (True,)):
                self.untaken.add(Out(node, 0 if given[1].value[0] else 1))
        return NodeFacts(given, [given[0]] * len(node.dtypes))

    def _visit_merge(self, node: Node) -> None:
        taken = [
            self.found[each.node].outputs[each.port]
            for each in node.inputs
            if each.node in self.found and each not in self.untaken
        ]
        if not taken:
            return
        if nodes.is_loop_merge(node):
            join = self._joins.setdefault(node, _Join())
            join.meet(Fact(taken[0].dims), is_first=True)
        else:
            join = _Join()
            for fact in taken:
                join.meet(fact, is_first=False)
        result = NodeFacts(taken, [self._joined(node, 0, join), Fact(())])
        self.found[node] = self._completed(node, result)

    def _visit_state(self, node: Node, given: Sequence[Fact]) -> NodeFacts:
        outputs = [_NOTHING] * len(node.dtypes)
        if node.role is Role.VARIABLE:
            shape = tf.TensorShape(node.attr("shape"))
            return NodeFacts(
                given, [Fact(tuple(shape.as_list())) if shape.is_fully_defined() else _NOTHING]
            )
        container, ports = self._step.handles.container_of(node), containers.ports_of(node)
        join = self._joins.setdefault(container, _Join())
        length = containers.length_told_by(node, given)
        if length:
            self.lengths[container] = length
        if ports is None or ports.written is not None:
            self._write(node, container, _NOTHING if ports is None else given[ports.written])  # type: ignore[index]
        if ports is not None and ports.read is not None:
            self._read.setdefault(container, join.fact)
            fact = self._joined(node, ports.read, join)
            if ports.is_stacked and fact.dims is not None:
                fact = Fact((None, *fact.dims))  # type: ignore[arg-type]
            outputs[ports.read] = fact
        return self._completed(node, NodeFacts(given, outputs))

    def _write(self, node: Node, container: Out, fact: Fact) -> None:
        ports, join = containers.ports_of(node), self._joins[container]
        if ports is not None and ports.is_stacked:
            fact = Fact(fact.dims[1:] if fact.dims else None)
        elif node.type not in containers.PUSHES:  # An element that was never set reads as zeros.
            fact = Fact(fact.dims)
        has_changed = join.meet(fact, is_first=container not in self._written)
        has_changed |= join.forget_turns()
        self._must_repeat |= has_changed and container in self._read
        self._written.add(container)
