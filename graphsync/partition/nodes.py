"""The planner's own copy of a graph. The script's may be finalized, and gets exported."""

from __future__ import annotations

import heapq
import itertools
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Operation, Tensor, tf
from graphsync.partition.layouts import REPLICATED, Choice, Layout

SWITCHES, MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")
NEXTS = ("NextIteration", "RefNextIteration")
FLOW = frozenset((*SWITCHES, *MERGES, *ENTERS, *EXITS, *NEXTS))
IDENTITIES = frozenset(("Identity", "RefIdentity", "StopGradient", "PreventGradient"))
INPUT = "Input"  # A value that is there before the step begins.
COND = ""  # In a context, where a loop has the name of its frame.

_serials = itertools.count()


class Unsplittable(Exception):
    """The step has to run on the chief alone."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.op = node and node.op


class Out(NamedTuple):
    node: Node
    port: int = 0

    @property
    def dtype(self) -> Any:
        return self.node.dtypes[self.port]

    @property
    def dims(self) -> Any:
        """A size for each axis, or None if the rank is unknown."""
        return self.node.dims[self.port]

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def value(self) -> Any:
        """An array of sizes, for a small tensor of integers."""
        return self.node.values[self.port]

    @property
    def layout(self) -> Layout:
        return self.node.choice.outputs[self.port]

    @property
    def context(self) -> tuple[str, ...]:
        node = self.node
        is_branch = node.type in SWITCHES and node.inputs[1].node.type != "LoopCond"
        return (*node.context, COND) if is_branch else node.context


class Node:
    def __init__(
        self,
        name: str,
        kind: str,
        inputs: Sequence[Out],
        dtypes: Sequence[Any],
        op: Operation,
        attrs: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.type, self.inputs, self.dtypes = name, kind, list(inputs), list(dtypes)
        self.op = op  # The script's op that it is, or is made from.
        self.attrs = attrs  # None if it has those of `op`.
        self.controls: list[Node] = []
        self.serial = next(_serials)
        self.shapes: list[Any] = [None] * len(dtypes)  # What TensorFlow knows.
        self.tensors: Sequence[Tensor] = ()  # Its outputs, if a Session can fetch and feed them.
        self.replaced_by: Sequence[Out] | None = None
        self.context: tuple[str, ...] = ()  # The conds and loops that its outputs are in.
        self.role = ""
        self.dims: list[Any] = []
        self.values: list[Any] = []
        self.choice = Choice((), [REPLICATED] * len(dtypes))

    def __repr__(self) -> str:
        return f"<{self.type} {self.name}>"

    def attr(self, name: str, otherwise: Any = None) -> Any:
        if self.attrs is not None:
            return self.attrs.get(name, otherwise)
        try:
            return self.op.get_attr(name)
        except ValueError:  # An older TensorFlow's op has fewer.
            return otherwise

    @property
    def outputs(self) -> list[Out]:
        return [Out(self, port) for port in range(len(self.dtypes))]

    @property
    def frames(self) -> tuple[str, ...]:
        return tuple(filter(None, self.context))

    def add(
        self, kind: str, inputs: Sequence[Out], dtypes: Sequence[Any] | None = None, **attrs: Any
    ) -> Node:
        """A new node that does a part of this one's work. By default its T is its first input's."""
        if dtypes is None:
            dtypes, attrs = [inputs[0].dtype.base_dtype], {"T": inputs[0].dtype.base_dtype, **attrs}
        return Node(f"{self.name}/{kind}_{next(_serials)}", kind, inputs, dtypes, self.op, attrs)

    def constant(self, value: Any, dtype: Any = tf.int32) -> Out:
        array = np.array(value, dtype.as_numpy_dtype)
        node = self.add("Const", [], [dtype], dtype=dtype, value=array)
        node.shapes = [list(array.shape)]
        return Out(node)

    def replace(self, outputs: Sequence[Out]) -> None:
        """Its readers get these instead. It stays, for those that only wait for it."""
        self.replaced_by, self.type, self.attrs = outputs, "NoOp", {}
        self.inputs, self.dtypes, self.shapes = [], [], []
        self.controls = list(dict.fromkeys(output.node for output in outputs))


def current(out: Out) -> Out:
    while out.node.replaced_by is not None:
        out = out.node.replaced_by[out.port]
    return out


def copy_op(op: Operation, prefix: str = "") -> Node:
    """With no inputs yet."""
    node = Node(prefix + op.name, op.type, [], [t.dtype for t in op.outputs], op)
    shapes = [tensor.shape for tensor in op.outputs]
    node.shapes = [None if shape.ndims is None else shape.as_list() for shape in shapes]
    return node


def number_as_built(copies: dict[Operation, Node]) -> None:
    for op in sorted(copies, key=compat.serial_number):
        copies[op].serial = next(_serials)


def sources(node: Node) -> list[Node]:
    return [given.node for given in node.inputs] + node.controls


def ancestors(ends: Iterable[Node]) -> list[Node]:
    """The ends too. It points each at what has replaced its inputs."""
    found = dict.fromkeys(ends)
    stack = list(found)
    while stack:
        node = stack.pop()
        node.inputs = list(map(current, node.inputs))
        for source in sources(node):
            if source not in found:
                found[source] = None
                stack.append(source)
    return list(found)


def ordered(
    nodes: Sequence[Node],
    is_late: Callable[[Node], bool] = lambda node: False,
    edges: Iterable[tuple[Node, Node]] = (),
) -> list[Node]:
    """Each after its inputs, but for a loop's next turn; and otherwise as the script built them."""
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    missing = dict.fromkeys(nodes, 0)
    own = ((source, node) for node in nodes for source in sources(node) if source.type not in NEXTS)
    for source, node in itertools.chain(own, edges):
        users[source].append(node)
        missing[node] += 1
    ready = sorted((is_late(node), node.serial, node) for node in nodes if not missing[node])
    result = []
    while ready:
        result.append(heapq.heappop(ready)[2])
        for user in users[result[-1]]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, (is_late(user), user.serial, user))
    if len(result) < len(nodes):
        raise Unsplittable("its graph has a cycle")
    return result


def readers(nodes: Sequence[Node]) -> dict[Out, list[tuple[Node, int]]]:
    """For each tensor that is read: the nodes, and which of their inputs it is."""
    found: dict[Out, list[tuple[Node, int]]] = {}
    for node in nodes:
        for place, given in enumerate(node.inputs):
            found.setdefault(given, []).append((node, place))
    return found


def is_loop_merge(node: Node) -> bool:
    return node.type in MERGES and any(given.node.type in NEXTS for given in node.inputs)


def find_contexts(order: Sequence[Node]) -> None:
    for node in order:
        contexts = [given.context for given in node.inputs if given.node.type not in NEXTS]
        context = max(contexts + [c.context for c in node.controls], key=len, default=())
        if node.type in ENTERS:
            context += (tf.compat.as_str(node.attr("frame_name")),)
        elif node.type in EXITS:
            context = context[: max(place for place, frame in enumerate(context) if frame)]
        elif node.type in MERGES and context[-1:] == (COND,):
            context = context[:-1]
        node.context = context


def constant_of(node: Node) -> np.ndarray:
    value = node.attr("value")
    return value if isinstance(value, np.ndarray) else tf.make_ndarray(value)
