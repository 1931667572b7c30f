"""Chooses a layout for every tensor of a step."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, NamedTuple

from graphsync.compat import tf
from graphsync.partition import containers, inference, nodes, roles, rules, sizes, values
from graphsync.partition.containers import Container
from graphsync.partition.layouts import CHIEF, PARTIAL, REPLICATED, SPLIT, Choice, Layout
from graphsync.partition.loops import LoopVariable
from graphsync.partition.nodes import ENTERS, INPUT, MERGES, NEXTS, Node, Out, Unsplittable
from graphsync.partition.rules import Axes
from graphsync.partition.sizes import Size
from graphsync.partition.step import Step

# Worth splitting even if their data is not: it may be noise, or have been gathered.
HEAVY = frozenset(
    "MatMul BatchMatMul BatchMatMulV2 Einsum Conv2D Conv3D DepthwiseConv2dNative".split()
)
_MOST_PASSES = 16


class Given(NamedTuple):
    """What is taken for granted of an input."""

    dims: Any
    layout: Layout
    value: Any = None


def is_seeded(node: Node) -> bool:
    return bool(node.attr("seed") or node.attr("seed2"))


class Propagation:
    """Leaves its choices on the step's nodes."""

    def __init__(
        self, step: Step, given: Mapping[Node, Given], rows: Size, splits_draws: bool
    ) -> None:
        self._step, self._given, self._rows, self._splits_draws = step, given, rows, splits_draws
        self._readers = nodes.readers(step.order)
        self._fetched = set(step.fetches)
        self._containers: dict[Any, Container] = {}
        self._loops: dict[Node, LoopVariable] = {}  # By its Enter, its Merge and its NextIteration.
        for node in filter(nodes.is_loop_merge, step.order):
            members = [node, *(each.node for each in node.inputs)]
            self._loops.update(dict.fromkeys(members, LoopVariable(rows)))
        self._at_source: dict[Node, tuple[Hashable, Layout]] = {}
        self.axes: dict[Node, Axes | None] = {}
        self._settle()
        if self._split_at_sources():
            self._settle()

    def _changes(self) -> int:
        states: list[Any] = [*self._containers.values(), *self._loops.values()]
        return sum(state.changes for state in states)

    def _settle(self) -> None:
        for _ in range(_MOST_PASSES):
            before = self._changes()
            self._of_batch: set[Node] = set()  # Computed from rows, and not summed over them.
            self._untaken: set[Out] = set()  # In a branch that the ranks or sizes rule out.
            for container in self._containers.values():
                container.forget()
            for node in self._step.order:
                self._visit(node)
            if self._changes() == before:
                return
        raise Unsplittable("the layouts in its loops do not settle")

    def _visit(self, node: Node) -> None:
        if node.type == INPUT:
            given = self._given[node]
            node.choice = Choice([], [given.layout])
            node.dims, node.values = [given.dims], [given.value]
        elif node.role == roles.CONTAINER:
            self._container_of(node).visit(node)
        elif node.role == roles.PLAIN and node.type in nodes.FLOW:
            self._visit_flow(node)
        else:
            self._visit_op(node)
        self._follow_branches(node)
        is_source = node.type == INPUT or node.role in (roles.DRAW, roles.ON_CHIEF, roles.CONTAINER)
        if is_source or (
            node.type not in values.READ_THE_SHAPE
            and any(g.node in self._of_batch and not g.layout.is_partial for g in node.inputs)
        ):
            self._of_batch.add(node)

    def _follow_branches(self, node: Node) -> None:
        """`tf.losses` and `tf.metrics` squeeze under a cond whatever has no static rank."""
        if node.type not in MERGES and self._untaken.intersection(node.inputs):
            self._untaken.update(node.outputs)
            layouts = [given.layout for given in node.inputs]
            if node in self.axes and node.role == roles.PLAIN and CHIEF not in layouts:
                node.choice = Choice(layouts, [REPLICATED] * len(node.dtypes))  # It never runs.
        elif node.type in nodes.SWITCHES and node.inputs[1].value is not None:
            way = node.inputs[1].value.item()
            if isinstance(way, bool):
                self._untaken.add(Out(node, int(not way)))

    def _container_of(self, node: Node) -> Container:
        tensors = [*node.inputs[:1], *node.outputs, *node.inputs]
        key = self._step.handles.find(next(t for t in tensors if not roles.is_number(t.dtype)))
        if key not in self._containers:
            self._containers[key] = Container(self._rows)
        return self._containers[key]

    def _visit_flow(self, node: Node) -> None:
        loop = self._loops.get(node)
        if node.type in MERGES:
            if loop is None:
                return self._join_branches(node)
            return loop.merge(node, next(g for g in node.inputs if g.node.type not in NEXTS))
        value = node.inputs[0]
        if loop is not None:
            layout = loop.enter(value) if node.type in ENTERS else loop.come_round(value)
        else:
            # A sum that enters a cond or a loop is reduced before, together with others.
            is_inside = node.type in nodes.EXITS or value.node.frames and node.type not in ENTERS
            keeps = value.layout.is_split or (value.layout == PARTIAL and is_inside)
            layout = value.layout if keeps else REPLICATED
        count = len(node.dtypes)
        node.choice = Choice([layout, REPLICATED][: len(node.inputs)], [layout] * count)
        inference.settle(node, [value.dims] * count, [value.value] * count)

    def _join_branches(self, node: Node) -> None:
        taken = [given for given in node.inputs if given not in self._untaken] or node.inputs
        shapes = [given.dims for given in taken]
        dims, layout = None, REPLICATED
        if None not in shapes and len(set(map(len, shapes))) == 1:
            dims = [each[0] if len(set(each)) == 1 else None for each in zip(*shapes)]
        split = next((given.layout for given in taken if given.layout.is_split), None)
        if split is not None:
            if dims is not None and all(
                given.layout.matches(split) or sizes.is_multiple(given.dims[split.axis], self._rows)
                for given in taken
            ):
                layout = split
        elif any(given.layout == PARTIAL for given in taken):
            layout = PARTIAL
        node.choice = Choice([layout] * len(node.inputs), [layout, REPLICATED])
        inference.settle(node, [dims, []])

    def _visit_op(self, node: Node) -> None:
        if node.type in ("ReadVariableOp", "ResourceGather"):
            self._look_up_shape(node)
        axes = self.axes[node] = rules.axes_of(node)
        inference.infer(node, axes)
        node.choice = self._choose(node, axes)
        for port, layout in enumerate(node.choice.outputs):
            if layout.is_split:
                if node.dims[port] is None:
                    node.choice = self._whole(node)
                    break
                if layout.outer and layout.inner:
                    size = sizes.times(self._rows, layout.outer * layout.inner)
                    node.dims[port] = [*node.dims[port]]
                    node.dims[port][layout.axis] = size

    def _look_up_shape(self, node: Node) -> None:
        """In a function, TensorFlow may not know it."""
        handle = node.inputs[0]
        variable = self._step.handles.variable_of(handle)
        shape = tf.TensorShape(variable and variable.attr("shape"))
        dims = shape.as_list() if shape.is_fully_defined() else None
        handle.node.dims[handle.port] = dims  # For a gather's rule, it stands for the variable.
        if node.type == "ReadVariableOp" and dims is not None:
            node.shapes = [dims]

    def _whole(self, node: Node) -> Choice:
        layout = CHIEF if node.role in (roles.ON_CHIEF, roles.DRAW) else REPLICATED
        inputs = [layout] * len(node.inputs)
        if node.type in nodes.SWITCHES:
            inputs[1] = REPLICATED
        return Choice(inputs, [layout] * len(node.dtypes))

    def _may_split(self, node: Node) -> bool:
        if node.role == roles.DRAW:
            return self._splits_draws and not is_seeded(node)
        return node.role == roles.PLAIN

    def _choose(self, node: Node, axes: Axes | None) -> Choice:
        if not self._may_split(node):
            return self._whole(node)
        layouts = [given.layout for given in node.inputs]
        if node.type in values.READ_THE_SHAPE:
            kept = [REPLICATED if layout == CHIEF else layout for layout in layouts]
            return Choice(kept, [REPLICATED] * len(node.dtypes))
        if any(layout.is_split for layout in layouts) and node.type in rules.MERGING_RULES:
            merged = rules.MERGING_RULES[node.type](node, self._rows)
            if merged is not None:
                return merged
        if axes is None:
            return self._whole(node)
        for labels, layout in zip(axes.inputs, layouts):
            if layout.is_split and labels is not None and not isinstance(labels, rules.Sizes):
                label = labels[layout.axis]
                if label is not None and label not in axes.whole:
                    return axes.choose(node, label, layout)
        if PARTIAL in layouts[: axes.linear] and self._stays_partial(node, axes):
            rest = [REPLICATED] * (len(layouts) - axes.linear)
            return Choice([PARTIAL] * axes.linear + rest, [PARTIAL])
        label, layout = self._at_source.get(node) or (None, SPLIT)
        if label is None and node.type in HEAVY and node.inputs[0].node in self._of_batch:
            label = axes.inputs[0][0]  # type: ignore[index]
        if self._has_rows_along(node, axes, label):
            return axes.choose(node, label, layout)
        return self._whole(node)

    def _has_rows_along(self, node: Node, axes: Axes, label: Hashable) -> bool:
        result = axes.outputs[0]
        if label is None or label in axes.whole or result is None or label not in result:
            return False
        return sizes.is_multiple(node.dims[0][list(result).index(label)], self._rows)

    def _stays_partial(self, node: Node, axes: Axes) -> bool:
        """Unless that would reduce the same numbers twice, or more numbers."""
        terms = node.inputs[: axes.linear]
        partial = [given for given in terms if given.layout == PARTIAL]
        if any(given.layout.is_split for given in terms):
            return False
        if node.frames:
            return True
        return (len(terms) == 1 or len(partial) > 1) and all(
            given not in self._fetched
            and len(self._value_readers(given)) == 1
            and (len(terms) == 1 or given.dims == node.dims[0])
            for given in partial
        )

    def _value_readers(self, tensor: Out) -> list[tuple[Node, int]]:
        found = self._readers.get(tensor, ())
        return [(node, place) for node, place in found if node.type not in values.READ_THE_SHAPE]

    def _split_at_sources(self) -> bool:
        """Replicated work that only split ops use, such as a mask, is split from its start."""
        wanted: dict[Node, Any] = {}
        for node in reversed(self._step.order):
            if len(node.dtypes) != 1 or Out(node).layout.is_split or Out(node) in self._fetched:
                continue
            layouts = [
                (wanted.get(reader) or reader.choice.inputs)[place]
                for reader, place in self._value_readers(Out(node))
                if not (reader.type in containers.PUSHES and place == 1)  # A stack will follow.
            ]
            if not (
                layouts and all(each.is_split and each.matches(layouts[0]) for each in layouts)
            ):
                continue
            axes, layout = self.axes.get(node), layouts[0]
            if node.type in ENTERS and node not in self._loops:
                wanted[node] = [layout]
            elif axes is not None and axes.outputs[0] is not None and self._may_split(node):
                label = axes.outputs[0][layout.axis] if layout.axis < len(axes.outputs[0]) else None
                is_free = not any(given.layout.is_split for given in node.inputs)
                if is_free and self._has_rows_along(node, axes, label):
                    self._at_source[node] = label, layout
                    wanted[node] = axes.choose(node, label, layout).inputs
        return bool(self._at_source)
