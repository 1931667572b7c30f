"""Finds which tensors stand for the same variable or container."""

from __future__ import annotations

from typing import Iterable, Sequence

from graphsync.analysis.ancestry import VARIABLES, is_link
from graphsync.compat import tf
from graphsync.partition.definitions import is_number, is_ref
from graphsync.partition.step.nodes import FLOW, IDENTITIES, Node, Out, Unsplittable

CONTAINER_PREFIXES = (
    "TensorArray",
    "TensorList",
    "EmptyTensorList",
    "StackV2",
    "StackPushV2",
    "StackPopV2",
    "Optional",
)


class Handles:
    """Sets of tensors. All in one set stand for the same thing."""

    def __init__(self) -> None:
        self._parents: dict[Out, Out] = {}
        self.variables: dict[Out, Node] = {}  # By the tensor that `find` gives.

    def find(self, tensor: Out) -> Out:
        """The tensor that represents this one's set."""
        root = tensor
        while root in self._parents:
            root = self._parents[root]
        while tensor != root:
            self._parents[tensor], tensor = root, self._parents[tensor]
        return root

    def join(self, tensors: Iterable[Out]) -> bool:
        """Returns whether they were in different sets."""
        roots = list(dict.fromkeys(map(self.find, tensors)))
        for root in roots[1:]:
            self._parents[root] = roots[0]
        return len(roots) > 1

    def variable_of(self, tensor: Out) -> Node | None:
        return self.variables.get(self.find(tensor))

    def container_of(self, node: Node) -> Out:
        """What represents the container that this op works on."""
        first = [*node.inputs[:1], *node.outputs]
        if node.type == "OptionalFromValue":
            first = [*node.outputs]
        return self.find(next(each for each in [*first, *node.inputs] if is_link(each.dtype)))


def _element(node: Node) -> Out | None:
    """What an op puts into a container or takes out, if that may be a handle itself."""
    if node.type in ("StackPushV2", "TensorListPushBack", "OptionalFromValue"):
        return node.inputs[-1]
    if node.type in ("StackPopV2", "TensorListPopBack", "OptionalGetValue"):
        return node.outputs[-1]
    return None


def link(order: Sequence[Node]) -> Handles:
    handles, nested = Handles(), []
    for node in order:
        links = [each for each in [*node.inputs, *node.outputs] if is_link(each.dtype)]
        element = _element(node)
        if element is not None and element in links:
            # An inner loop keeps its containers in those of the outer loop.
            nested.append((node, element))
            links.remove(element)
            if node.type == "StackPushV2":
                links.remove(Out(node))
        if node.type in FLOW or node.type in IDENTITIES:
            handles.join(links)
        elif node.type.startswith((*CONTAINER_PREFIXES, "AddN", "ZerosLike")):
            handles.join(each for each in links if not is_ref(each.dtype))
        elif node.dtypes and is_ref(node.dtypes[0]) and node.inputs:
            handles.join([node.inputs[0], Out(node)])
    has_changed = True
    while has_changed:
        held: dict[Out, Out] = {}
        has_changed = False
        for node, element in nested:
            first = held.setdefault(handles.container_of(node), element)
            has_changed |= handles.join([first, element])
    for node in order:
        if node.type in VARIABLES:
            if not node.is_in_script or node.controls or not is_number(node.attr("dtype")):
                raise Unsplittable("it has a variable that the other workers cannot hold", node)
            if handles.variables.setdefault(handles.find(Out(node)), node) is not node:
                raise Unsplittable("it chooses between variables", node)
    return handles


def containers_of_numbers(order: Sequence[Node], handles: Handles) -> set[object]:
    """The containers that every worker can have: only their own ops use them, and not for text."""
    found: set[object] = set()
    on_chief: set[object] = set()
    for node in order:
        tensors = [*node.outputs, *node.inputs]
        links = [handles.find(each) for each in tensors if each.dtype in (tf.resource, tf.variant)]
        if node.type.startswith(CONTAINER_PREFIXES):
            has_text = any(each.dtype.base_dtype == tf.string for each in tensors)
            (on_chief if has_text else found).update(links)
        elif not (node.type in FLOW or node.type in (*IDENTITIES, "AddN", "ZerosLike")):
            on_chief.update(links)
    return found - on_chief.difference(handles.variables)
