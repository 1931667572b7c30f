"""Which nodes hold state, and which only the chief can run."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

from graphsync.compat import Operation, tf
from graphsync.partition import functions, rules
from graphsync.partition.nodes import FLOW, IDENTITIES, INPUT, Node, Out, Unsplittable

PLAIN = "plain"
VARIABLE, WRITE = "variable", "write"  # Every worker has a copy, and updates it alike.
CONTAINER = "container"  # An op of a TensorArray, a TensorList or a stack.
DRAW = "draw"  # Of random numbers.
ON_CHIEF = "on the chief"

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_READS += ("VarIsInitializedOp", "IsVariableInitialized")  # type: ignore[assignment]
_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceCountUpTo")
_CONTAINERS = (
    "TensorArray",
    "TensorList",
    "EmptyTensorList",
    "StackV2",
    "StackPushV2",
    "StackPopV2",
)
_HANDLES = (tf.resource, tf.variant)
_PASS_ON = FLOW | IDENTITIES
_ONLY_TALK = ("Assert", "Print", "PrintV2")


@functools.lru_cache(maxsize=None)
def is_number(dtype: Any) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool


def is_fetchable(dtype: Any) -> bool:
    return is_number(dtype) or dtype == tf.string


def _is_ref(dtype: Any) -> bool:
    return dtype != dtype.base_dtype


def is_handle(node: Node) -> bool:
    """Of a queue, an iterator or a table."""
    is_source = not node.inputs and len(node.dtypes) == 1 and node.type not in VARIABLES
    return is_source and not is_fetchable(node.dtypes[0])


_kinds: dict[str, tuple[bool, bool, bool]] = {}


def _kind(node: Node) -> tuple[bool, bool, bool]:
    """Whether its type has state, draws numbers, and is one that only the script's process has."""
    if (
        node.attrs is not None
        or node.type == INPUT
        or node.type in FLOW
        or node.op.type != node.type
    ):
        return False, False, False
    if node.type not in _kinds:
        definition = node.op.op_def
        attrs = {attr.name: attr.type for attr in definition.attr}
        is_own = not hasattr(tf.raw_ops, node.type) or "PyFunc" in node.type
        is_own |= any("func" in kind for kind in attrs.values())
        is_random = definition.is_stateful and "seed" in attrs and "shared_name" not in attrs
        has_state = definition.is_stateful and (is_random or node.type not in rules.RULES)
        _kinds[node.type] = has_state, is_random, is_own
    return _kinds[node.type]


def has_effect(node: Node) -> bool:
    """Running it twice would show."""
    return _kind(node)[0] and not node.type.startswith(_CONTAINERS)


def is_input(node: Node) -> bool:
    """Given that it depends on no variable."""
    if node.type in functions.INLINERS:
        return any(given.dtype == tf.resource for given in node.inputs)
    if node.type in _ONLY_TALK or _kind(node)[1] or is_handle(node):
        return False
    takes_text = any(not is_number(given.dtype) for given in node.inputs)
    is_parser = takes_text and any(map(is_number, node.dtypes)) and node.type not in FLOW
    return not node.type.startswith(_CONTAINERS) and (has_effect(node) or is_parser)


class Handles:
    """Which tensors stand for the same variable or container."""

    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}
        self.variables: dict[Any, Node] = {}

    def find(self, item: Any) -> Any:
        root = item
        while root in self._parents:
            root = self._parents[root]
        while item != root:
            self._parents[item], item = root, self._parents[item]
        return root

    def join(self, items: Iterable[Any]) -> None:
        roots = list(dict.fromkeys(map(self.find, items)))
        self._parents.update(dict.fromkeys(roots[1:], roots[0] if roots else None))

    def variable_of(self, tensor: Out) -> Node | None:
        return self.variables.get(self.find(tensor)) if _is_link(tensor.dtype) else None


@functools.lru_cache(maxsize=None)
def _is_link(dtype: Any) -> bool:
    return dtype in _HANDLES or _is_ref(dtype)


def _element(node: Node) -> Out | None:
    """What a push or a pop passes."""
    if node.type in ("StackPushV2", "TensorListPushBack"):
        return node.inputs[1]
    return node.outputs[-1] if node.type in ("StackPopV2", "TensorListPopBack") else None


def _link(order: Sequence[Node]) -> Handles:
    handles, stacked = Handles(), []
    for node in order:
        links = [each for each in [*node.inputs, *node.outputs] if _is_link(each.dtype)]
        element = _element(node)
        if element in links:  # An inner loop keeps its containers on the outer loop's stacks.
            stacked.append((node.inputs[0], element))
            links = [each for each in links if each != element]
            if node.type == "StackPushV2":
                links.remove(Out(node))
        if node.type in _PASS_ON or node.type.startswith((*_CONTAINERS, "AddN", "ZerosLike")):
            handles.join(links)
        elif node.dtypes and _is_ref(node.dtypes[0]) and node.inputs:
            handles.join([node.inputs[0], Out(node)])
    for _ in range(3):  # For each depth of loops.
        held: dict[Any, Out] = {}
        for stack, element in stacked:
            handles.join([held.setdefault(handles.find(stack), element), element])
    for node in order:
        if node.type in VARIABLES:
            if not node.tensors or node.controls or not is_number(node.attr("dtype")):
                raise Unsplittable("it has a variable that the other workers cannot hold", node)
            if handles.variables.setdefault(handles.find(Out(node)), node) is not node:
                raise Unsplittable("it chooses between variables", node)
    return handles


def _role_with_variable(node: Node, handles: Handles) -> str:
    if node.type in _PASS_ON or node.type in _READS:
        return PLAIN
    if any(given.dtype == tf.resource for given in node.inputs):
        if not node.type.startswith((*_WRITES, "ResourceStridedSliceAssign")):
            raise Unsplittable(f"{node.type} takes a variable, and may change it", node)
    elif node.attrs is not None or not any(arg.is_ref for arg in node.op.op_def.input_arg):
        return ""
    if node.frames:
        raise Unsplittable("it updates a variable inside a loop", node)
    if _kind(node)[2]:
        raise Unsplittable(f"{node.type} is the script's own op, and changes a variable", node)
    return WRITE


def assign(order: Sequence[Node]) -> Handles:
    handles = _link(order)
    on_all: set[Out] = set()
    on_chief: set[Out] = set()
    for node in order:
        if node.type.startswith(_CONTAINERS):
            links = [each for each in [*node.outputs, *node.inputs] if _is_link(each.dtype)]
            has_text = any(e.dtype == tf.string for e in [*node.inputs, *node.outputs])
            (on_chief if has_text else on_all).update(map(handles.find, links))
    containers = on_all - on_chief
    for node in order:
        tensors = [*node.inputs, *node.outputs]
        if node.type in VARIABLES:
            node.role = VARIABLE
        elif any(map(handles.variable_of, node.inputs)):
            node.role = _role_with_variable(node, handles)
        if node.role:
            continue
        others = [
            each
            for each in tensors
            if not is_number(each.dtype.base_dtype)
            or (_is_ref(each.dtype) and not handles.variable_of(each))
        ]
        has_state, is_random, is_own = _kind(node)
        if others and all(handles.find(each) in containers for each in others):
            node.role = PLAIN if node.type in _PASS_ON else CONTAINER
        elif node.type == "TemporaryVariable":
            raise Unsplittable("it has a temporary variable", node)
        elif is_random:
            node.role = DRAW
        else:
            node.role = ON_CHIEF if others or has_state or is_own else PLAIN
    return handles


def written_by(ops: Iterable[Operation]) -> set[str]:
    """The names of the variables that a run of these ops of the script's may change."""
    names = set()
    for op in ops:
        if op.type not in _PASS_ON and op.type not in _READS:
            takes_refs = any(arg.is_ref for arg in op.op_def.input_arg)
            links = [
                t for t in op.inputs if t.dtype == tf.resource or takes_refs and _is_ref(t.dtype)
            ]
            seen = {tensor.op for tensor in links}
            stack = list(seen)
            while stack:
                source = stack.pop()
                if source.type in VARIABLES:
                    names.add(source.name)
                fresh = {t.op for t in source.inputs if _is_link(t.dtype)} - seen
                seen |= fresh
                stack += fresh
    return names
