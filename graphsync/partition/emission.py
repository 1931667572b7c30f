"""Writes what each worker runs, from the layouts that have been chosen."""

from __future__ import annotations

import collections
from typing import Any, Mapping, NamedTuple

from graphsync.compat import tf
from graphsync.partition import nodes, roles, shards, sizes, values
from graphsync.partition.conversions import COUNT, ROWS, Converter
from graphsync.partition.layouts import CHIEF, REPLICATED, SHARE, Layout
from graphsync.partition.nodes import ENTERS, INPUT, NEXTS, Node, Out, Unsplittable
from graphsync.partition.propagation import is_seeded
from graphsync.partition.rewrites import SUM_TO_SHAPE
from graphsync.partition.sizes import Size
from graphsync.partition.step import Step
from graphsync.partition.writer import ALL, CHIEF_ONLY, EXECUTORS, Writer, node_of

_LARGE = 1 << 16  # A constant with more elements is sent once for all plans.
# A ref variable's readers see its memory through these, and so any update that comes first.
_ALIASES = {*nodes.FLOW, *nodes.IDENTITIES, "Reshape", "ExpandDims", "Squeeze"}


class Feed(NamedTuple):
    tensor: str  # The script's.
    placeholder: str
    layout: Layout


class Emission:
    """On the executors, a tensor that only the chief has is a zero.

    So the control flow and the order of ops are the same there.
    """

    def __init__(
        self,
        step: Step,
        prefix: str,
        rows: Size,
        sample: Mapping[str, int],
        draws_all: bool,
        is_sharded: bool,
    ) -> None:
        self.writer = writer = Writer(prefix)
        self.feeds: list[Feed] = []
        self.shared: list[Node] = []  # The script's own nodes, which the plan uses as they are.
        self.draws: dict[str, Node] = {}  # By the PyFunc that stands for each. It lacks a token.
        self.hidden_draws: list[Node] = []  # Those that a whole run cannot be made to repeat.
        self.gate = ""  # A PyFunc, with no token either, that runs before the first write.
        self.on_chief: set[str] = set()
        self._step, self._draws_all, self._sample = step, draws_all, sample
        self._converter = Converter(writer, rows, sample)
        self._tensors: dict[tuple[Out, Layout], str] = {}
        self._names = {node: self._name(node) for node in step.order}
        self._inputs = {node: name for name, node in step.inputs.items()}
        self._aliases: dict[Out, Node] = {}
        self._last_write: dict[Node, str] = {}
        self._reads: dict[Node, list[str]] = collections.defaultdict(list)
        self._unconditional: list[str] = []
        readers = nodes.readers(step.order)
        self.shards, self.shardable = shards.Shards(writer), shards.find(step, readers)
        self._sharded = self.shardable if is_sharded else {}
        self._scattered = {n.inputs[each.gradient]: each for n, each in self._sharded.items()}
        fetched = set(step.fetches)
        for node in step.order:
            self._emit(node)
            for out in node.outputs:  # At once, so that the collectives precede the updates.
                wanted = [self._wanted(*reader) for reader in readers.get(out, ())]
                for layout in dict.fromkeys(wanted + [CHIEF] * (out in fetched)):
                    self._get(out, layout)
        self.fetches = [self._get(out, CHIEF) for out in step.fetches]
        # An executor fetches nothing, and must still make the writes that a fetch waits for.
        writes = [node for node in step.order if node.role == roles.WRITE]
        self.targets = [self._names[node] for node in dict.fromkeys(step.targets + writes)]
        writer.finish()

    def _name(self, node: Node) -> str:
        is_large = node.type == "Const" and sizes.product(node.shapes[0]) > _LARGE
        is_shared = node.role == roles.VARIABLE or roles.is_handle(node) or is_large
        if is_shared and node.tensors and not node.controls and node.type != INPUT:
            self.shared.append(node)
            return node.name
        return self.writer.prefix + node.name

    def _wanted(self, reader: Node, place: int) -> Layout:
        return SHARE if reader.inputs[place] in self._scattered else reader.choice.inputs[place]

    def _get(self, out: Out, layout: Layout) -> str:
        node = out.node
        if node.type in NEXTS:
            return self._names[node]
        if layout.matches(out.layout):
            layout = out.layout
        if (out, layout) not in self._tensors:
            frames, self.writer.frames = self.writer.frames, node.frames
            self._tensors[out, layout] = self._convert(out, layout)
            self.writer.frames = frames
        return self._tensors[out, layout]

    def _convert(self, out: Out, layout: Layout) -> str:
        node, dtype = out.node, out.dtype.base_dtype
        if node.type == INPUT and (layout in (CHIEF, REPLICATED) or layout == out.layout):
            return self._feed(out, layout)
        if layout == out.layout:
            return f"{self._names[node]}:{out.port}"
        if layout == SHARE:
            share = self.shards.scatter(self._get(out, out.layout), self._scattered[out])
            self._unconditional.append(share)
            return share
        if node.type in ENTERS and node.attr("is_constant"):  # Once, and not in every turn.
            outer = self._get(node.inputs[0], REPLICATED if layout == CHIEF else layout)
            return self.writer.lift(outer, dtype, len(node.frames) - 1)
        if layout == CHIEF:
            return self._get(out, REPLICATED)
        if layout != REPLICATED:
            return self._converter.from_replicated(self._get(out, REPLICATED), out, layout)
        result = self._converter.to_replicated(self._get(out, out.layout), out)
        if out.layout.kind != "local sizes":
            self._unconditional += [node_of(result)] * (not out.context)
        return result

    def _feed(self, out: Out, layout: Layout) -> str:
        dims = [size if sizes.is_known(size) else None for size in out.dims]
        if layout.is_split:
            dims[layout.axis] = None
        shape, add = tf.TensorShape(dims).as_proto(), self.writer.add
        name = add(
            "Placeholder",
            [],
            None,
            CHIEF_ONLY if layout == CHIEF else ALL,
            dtype=out.dtype,
            shape=shape,
        )
        if layout == CHIEF:
            add("Identity", [self.writer.constant(0)], name, EXECUTORS, T=tf.int32)
        self.feeds.append(Feed(self._inputs[out.node], name, layout))
        return name

    def _is_zero(self, out: Out, layout: Layout) -> bool:
        return layout == CHIEF and (out.layout == CHIEF or out.node.type == INPUT)

    def _emit(self, node: Node) -> None:
        writer, name = self.writer, self._names[node]
        writer.frames = node.frames
        if name == node.name:
            if node.role == roles.VARIABLE and node.type != "VarHandleOp":
                self._aliases[Out(node)] = node
            return
        if node.type == INPUT:
            writer.add("NoOp", [], name)
            return
        is_enter, is_exit = node.type in ENTERS, node.type in nodes.EXITS
        writer.frames = (
            node.frames[:-1] if is_enter else node.inputs[0].node.frames if is_exit else node.frames
        )
        layouts = [self._wanted(node, place) for place in range(len(node.inputs))]
        inputs = [
            writer.lift(self._get(given, layout), given.dtype.base_dtype, len(given.node.frames))
            if given.node.type not in NEXTS
            else self._names[given.node]
            for given, layout in zip(node.inputs, layouts)
        ]
        controls = [self._names[c] for c in node.controls if len(c.frames) == len(writer.frames)]
        controls = ["^" + each for each in dict.fromkeys(controls + self._order_with_writes(node))]
        if node.role == roles.ON_CHIEF or (node.role == roles.DRAW and Out(node).layout == CHIEF):
            self._emit_on_chief(node, inputs, controls)
        elif node in self._sharded:
            self.shards.emit(node, self._sharded[node], inputs, controls, name)
        elif node.type == SUM_TO_SHAPE:
            dtype, index = node.dtypes[0], node.inputs[1].dtype
            total = writer.add("Sum", inputs[:2] + controls, T=dtype, Tidx=index)
            writer.add("Reshape", [total, inputs[2]], name, T=dtype, Tshape=node.inputs[2].dtype)
        elif node.choice.is_mean:
            mine, dtype = self._copy(node, inputs + controls, writer.name("Mean")), node.dtypes[0]
            writer.add("Mul", [mine, self._converter.share_of_rows(dtype)], name, T=dtype)
        else:
            self._copy(node, inputs + controls, name)
        if is_exit:
            frame, writer.frames = writer.frames[-1], node.frames
            writer.note_exit(name, frame)
        if node.type in values.READ_THE_SHAPE and node.type != "Rank" and node.role == roles.PLAIN:
            self._give_whole_shapes(node)

    def _copy(self, node: Node, inputs: list[str], name: str, who: str = ALL, **attrs: Any) -> str:
        like = node.op.node_def if node.attrs is None else None
        attrs = {**(node.attrs or {}), **(node.choice.attrs or {}), **attrs}
        if node.type in ENTERS:
            attrs.update(
                frame_name=node.frames[-1], parallel_iterations=node.attr("parallel_iterations")
            )
        return self.writer.add(node.type, inputs, name, who, like, **attrs)

    def _give_whole_shapes(self, node: Node) -> None:
        for out, given in zip(node.outputs, node.inputs):
            if given.layout.is_split:
                layout = None if node.type == "Size" else given.layout.local_sizes(given.rank)
                mine = f"{self._names[node]}:{out.port}"
                self._tensors[out, REPLICATED] = self._converter.rescale(
                    mine, out.dtype, layout, COUNT, ROWS
                )
                if layout is not None:
                    self._tensors[out, layout] = mine

    def _emit_on_chief(self, node: Node, inputs: list[str], controls: list[str]) -> None:
        writer, name = self.writer, self._names[node]
        writer.in_turns.update(node.frames if roles.has_effect(node) else ())
        self.on_chief.add(name)
        if node.role == roles.DRAW and (node.context or not node.tensors or node.op.control_inputs):
            self.hidden_draws.append(node)
        if node.role == roles.DRAW and (self._draws_all or is_seeded(node)):
            # The script's own kernel draws, as it has the count of what was drawn before.
            if not node.tensors or node.op.control_inputs:
                if is_seeded(node):
                    raise Unsplittable(
                        "a seeded random op is in a function, or waits for an op", node
                    )
                self._copy(node, inputs + controls, name, CHIEF_ONLY)
            else:
                dtypes = [each.dtype.base_dtype for each in node.inputs]
                writer.add(
                    "PyFunc", inputs + controls, name, CHIEF_ONLY, Tin=dtypes, Tout=node.dtypes
                )
                self.draws[name] = node
        else:
            self._copy(node, inputs + controls, name, CHIEF_ONLY)
        if node.type in nodes.FLOW:
            self._copy(node, inputs + controls, name, EXECUTORS, T=tf.int32)
            writer.graphs[EXECUTORS].node[-1].op = node.type.replace("Ref", "")
            return
        for given, layout, tensor in zip(node.inputs, node.choice.inputs, inputs):
            if given.node.type in nodes.SWITCHES:  # Only its output tells which way it has gone.
                dtype = tf.int32 if self._is_zero(given, layout) else given.dtype.base_dtype
                tensor = writer.add("Identity", [tensor], None, EXECUTORS, T=dtype)
            controls = [*controls, "^" + node_of(tensor)]
        zero = writer.add("Identity", [writer.constant(0), *controls], None, EXECUTORS, T=tf.int32)
        count = max(1, len(node.dtypes))
        writer.add("IdentityN", [zero] * count, name, EXECUTORS, T=[tf.int32] * count)

    def _order_with_writes(self, node: Node) -> list[str]:
        """What it has to wait for, so that all copies of a variable come to the same bits.

        A read that races with a write goes first. No write starts before the collectives are over,
        so a step that fails on any worker has changed nothing.
        """
        handles, name, before = self._step.handles, self._names[node], []
        used = {self._aliases.get(given) or handles.variable_of(given) for given in node.inputs}
        if node.inputs and node.inputs[0] in self._aliases and node.type in _ALIASES:
            self._aliases.update(dict.fromkeys(node.outputs[:2], self._aliases[node.inputs[0]]))
            return []
        if node.frames or node.type in _ALIASES:
            return []
        written = set()
        if node.role == roles.WRITE:
            if not self.gate:
                waits = ["^" + each for each in self._unconditional]
                self.gate = self.writer.add("PyFunc", waits, None, CHIEF_ONLY, Tin=[], Tout=[])
                self.writer.add("NoOp", waits, self.gate, EXECUTORS)
            before.append(self.gate)
            written = set(filter(None, map(handles.variable_of, _written(node))))
            if node.dtypes and handles.variable_of(Out(node)):
                self._aliases[Out(node)] = handles.variable_of(Out(node))  # type: ignore[assignment]
        for variable in sorted(filter(None, used), key=lambda each: each.serial):
            before += filter(None, [self._last_write.get(variable)])
            if variable in written:
                before += self._reads[variable]
            if not node.context:  # What waits for a branch that is not taken would not run.
                if variable in written:
                    self._last_write[variable], self._reads[variable] = name, []
                else:
                    self._reads[variable].append(name)
        return before


def _written(node: Node) -> list[Out]:
    """A ref variable may also be the value that is assigned."""
    takes = [arg.is_ref for arg in node.op.op_def.input_arg]
    return [
        given for given, is_ref in zip(node.inputs, takes) if is_ref or given.dtype == tf.resource
    ]
