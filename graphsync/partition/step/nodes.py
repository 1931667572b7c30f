"""The planner's own copy of a graph. The script's may be finalized, and gets exported."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from graphsync import compat
from graphsync.compat import Graph, Operation, Tensor, tf
from graphsync.partition import definitions
from graphsync.partition.definitions import Definition

SWITCHES, MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")
NEXTS = ("NextIteration", "RefNextIteration")
FLOW = frozenset((*SWITCHES, *MERGES, *ENTERS, *EXITS, *NEXTS))
IDENTITIES = frozenset(("Identity", "RefIdentity", "StopGradient", "PreventGradient"))
INPUT = "Input"  # The type of a node whose value is there before the step begins.


class Unsplittable(Exception):
    """The step has to run on the chief alone. The text completes "... as"."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.op = node and node.op


class Out(NamedTuple):
    """One output of a node."""

    node: Node
    port: int = 0

    @property
    def dtype(self) -> tf.DType:
        return self.node.dtypes[self.port]

    @property
    def name(self) -> str:
        """A name that is the same in every reading of one graph."""
        return self.node.origins.get(self.port) or f"{self.node.name}:{self.port}"


class Scope(NamedTuple):
    """When a node runs: once in each turn of some loops, if some conditions hold."""

    frames: tuple[str, ...] = ()  # The loops, from the outermost.
    # Each is a predicate and its value. None stands for a condition that no predicate tells.
    conditions: frozenset[tuple[Out, int | None]] = frozenset()


TOP_LEVEL = Scope()
_NONE: Mapping[int, str] = {}


class Node:
    """One op. It may be edited while a `Step` is being made, and never afterwards."""

    __slots__ = (
        "added",
        "colocation",
        "controls",
        "definition",
        "dtypes",
        "inputs",
        "is_in_function",
        "name",
        "op",
        "origins",
        "outputs",
        "replaced_by",
        "role",
        "scope",
        "serial",
        "tensors",
        "type",
    )

    def __init__(self, name: str, definition: Definition, op: Operation, serial: int) -> None:
        self.name = name
        self.op = op  # The script's op that it is, or is made from.
        self.serial = serial  # Tells the order in which the script built its ops.
        self.inputs: Sequence[Out] = ()
        self.controls: Sequence[Node] = ()
        self.tensors: Sequence[Tensor] = ()  # The script's tensors that have its outputs' values.
        self.is_in_function = False  # If so, a Session cannot fetch or feed those.
        self.colocation: Sequence[bytes] = ()
        self.replaced_by: Sequence[Out] | None = None
        self.origins: Mapping[int, str] = _NONE  # By port, the tensor that a rewrite has replaced.
        self.added = 0  # It numbers the nodes that are made from this one.
        self.scope = TOP_LEVEL
        self.role: Any = None  # See roles.py.
        self.redefine(definition)

    def __repr__(self) -> str:
        return f"<{self.type} {self.name}>"

    def redefine(self, definition: Definition) -> None:
        self.definition, self.type, self.dtypes = definition, definition.type, definition.dtypes
        self.outputs = tuple([Out(self, port) for port in range(len(self.dtypes))])

    def attr(self, name: str, otherwise: Any = None) -> Any:
        return self.definition.attr(name, otherwise)

    @property
    def is_in_script(self) -> bool:
        """Whether the script's Session can fetch and feed its outputs, as `tensors`."""
        return bool(self.tensors) and not self.is_in_function

    def add(self, op_type: str, *inputs: Out, **attrs: Any) -> Node:
        """A new node that does a part of this one's work."""
        dtypes = tuple(current(given).dtype for given in inputs)
        return self.add_defined(definitions.define(op_type, dtypes, **attrs), *inputs)

    def add_defined(self, definition: Definition, *inputs: Out) -> Node:
        if self.definition.device:
            definition = definition.changed()
            definition.device = definition.proto.device = self.definition.device
        self.added += 1
        name = f"{self.name}/graphsync_{definition.type}_{self.added}"
        node = Node(name, definition, self.op, self.serial)
        node.inputs, node.colocation = inputs, self.colocation
        return node

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> Out:
        return Out(self.add_defined(definitions.constant(value, dtype)))

    def replace(self, outputs: Sequence[Out], awaited: Sequence[Node] | None = None) -> None:
        """Its readers get `outputs` instead. It becomes a NoOp, for those that only wait for it."""
        if awaited is None:
            awaited = list(dict.fromkeys(output.node for output in outputs))
        self.replaced_by, self.inputs, self.controls, self.tensors = outputs, (), awaited, ()
        self.redefine(definitions.define("NoOp", ()))


class _FrozenNode(Node):
    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{self} belongs to a Step, which cannot be changed")


def freeze(node: Node) -> None:
    node.inputs, node.controls = tuple(node.inputs), tuple(node.controls)
    node.__class__ = _FrozenNode


def current(out: Out) -> Out:
    """The tensor that has replaced this one, or else itself."""
    while out.node.replaced_by is not None:
        out = out.node.replaced_by[out.port]
    return out


class Reader:
    """Copies ops of one graph, with all that they depend on."""

    def __init__(self, graph: Graph, given: dict[str, Out], prefix: str = "") -> None:
        """The copies read what is `given` in place of the tensors of those names."""
        self.copies: dict[str, Node] = {}
        self._graph, self._prefix = graph, prefix
        self._waiting: list[tuple[Node, Sequence[str]]] = []
        # A NodeDef leaves out the port of a first output.
        self._tensors = {name[:-2] if name.endswith(":0") else name: given[name] for name in given}

    def tensor(self, name: str) -> Out:
        if name.endswith(":0"):
            name = name[:-2]
        found = self._tensors.get(name)
        if found is None:
            op_name, _, port = name.partition(":")
            found = self._tensors[name] = self._copy(op_name).outputs[int(port or 0)]
        return found

    def op(self, name: str) -> Node:
        """The node of the op with this name.

        If something waits for a fed op, TensorFlow runs it, unless it is a Placeholder.
        """
        if name in self._tensors and name not in self.copies:
            if self._graph.get_operation_by_name(name).type.startswith("Placeholder"):
                return self._tensors[name].node
        return self._copy(name)

    def _copy(self, name: str) -> Node:
        node = self.copies.get(name)
        if node is None:
            op = self._graph.get_operation_by_name(name)
            proto = op.node_def
            inputs, attrs = proto.input[:], proto.attr
            colocation = attrs[compat.COLOCATION].list.s[:] if compat.COLOCATION in attrs else ()
            definition = definitions.of_op(op, proto)
            node = Node(self._prefix + name, definition, op, compat.serial_number(op))
            node.tensors, node.colocation, self.copies[name] = op.outputs, colocation, node
            if inputs:
                self._waiting.append((node, inputs))
        return node

    def finish(self) -> None:
        """Copies all that the ops asked for so far depend on."""
        while self._waiting:
            node, names = self._waiting.pop()
            node.inputs = [self.tensor(name) for name in names if name[0] != "^"]
            if len(node.inputs) < len(names):
                node.controls = [self.op(name[1:]) for name in names if name[0] == "^"]


def is_dead_by_controls(node: Node, is_dead: Callable[[Node], bool]) -> bool:
    """A ControlTrigger runs even if what it waits for is dead. Loops' gradients count on that.

    So it counts as dead only if it has nothing left to wait for, and that does not spread.
    """
    if node.type == "ControlTrigger":
        return bool(node.controls) and all(map(is_dead, node.controls))
    return any(is_dead(each) and each.type != "ControlTrigger" for each in node.controls)


def sources(node: Node) -> list[Node]:
    found = [given.node for given in node.inputs]
    found += node.controls
    return found


def reachable(
    starts: Iterable[Node], step: Callable[[Node], Iterable[Node]] = sources
) -> set[Node]:
    """The `starts`, and what repeated steps lead to from them: by default, their ancestors."""
    found = set(starts)
    stack = list(found)
    while stack:
        for node in step(stack.pop()):
            if node not in found:
                found.add(node)
                stack.append(node)
    return found


def is_loop_merge(node: Node) -> bool:
    return node.type in MERGES and any(given.node.type in NEXTS for given in node.inputs)


def is_loop_switch(node: Node) -> bool:
    return node.type in SWITCHES and node.inputs[1].node.type == "LoopCond"


def is_invariant(node: Node) -> bool:
    """Whether it hands the same tensor to every turn of a loop."""
    return node.type in ENTERS and node.attr("is_constant")
