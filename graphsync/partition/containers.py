"""TensorArrays, TensorLists and gradient stacks. All the elements of one have the same layout."""

from __future__ import annotations

from typing import Any, NamedTuple

from graphsync.partition import inference, sizes
from graphsync.partition.layouts import REPLICATED, Choice, Layout
from graphsync.partition.nodes import Node, Out
from graphsync.partition.sizes import Size


class _Ports(NamedTuple):
    written: int | None = None  # The input with an element,
    read: int | None = None  # or the output.
    is_stacked: bool = False  # That has many, along its first axis.
    shape: int | None = None  # The input with the shape of an element.


PORTS = {
    "StackV2": _Ports(),
    "StackPushV2": _Ports(written=1, read=0),
    "StackPopV2": _Ports(read=0),
    "TensorArrayV3": _Ports(),
    "TensorArrayGradV3": _Ports(),
    "TensorArraySizeV3": _Ports(),
    "TensorArrayCloseV3": _Ports(),
    "TensorArrayWriteV3": _Ports(written=2),
    "TensorArrayReadV3": _Ports(read=0),
    "TensorArrayScatterV3": _Ports(written=2, is_stacked=True),
    "TensorArrayGatherV3": _Ports(read=0, is_stacked=True),
    "EmptyTensorList": _Ports(shape=0),
    "TensorListReserve": _Ports(shape=0),
    "TensorListFromTensor": _Ports(written=0, is_stacked=True, shape=1),
    "TensorListStack": _Ports(read=0, is_stacked=True, shape=1),
    "TensorListSetItem": _Ports(written=2),
    "TensorListGetItem": _Ports(read=0, shape=2),
    "TensorListPushBack": _Ports(written=1),
    "TensorListPopBack": _Ports(read=1, shape=1),
    "TensorListLength": _Ports(),
    "TensorListElementShape": _Ports(),
    "TensorListResize": _Ports(),
    "AddN": _Ports(),
    "ZerosLike": _Ports(),
}
PUSHES = ("StackPushV2", "TensorListPushBack")


class Container:
    """Its layout only ever goes from replicated to split, and from there back for good."""

    def __init__(self, rows: Size) -> None:
        self._rows = rows
        self.layout, self._is_fixed = REPLICATED, False
        self._varying: set[int] = set()
        self._dims: Any = None
        self.changes = 0
        self.forget()

    def forget(self) -> None:
        """For another pass over the graph."""
        self._value: Any = None
        self._writes = 0

    def _fix(self) -> None:
        self.changes += self.layout.is_split
        self.layout, self._is_fixed = REPLICATED, True

    def _write(self, node: Node, element: Out, shift: int) -> None:
        dims = element.dims and element.dims[shift:]
        is_gradient = self._writes and _is_gradient(node)  # It has the shape of what it is of.
        self._writes += 1
        self._value = element.value if self._writes == 1 and node.type in PUSHES else None
        if self._writes == 1:
            self._dims = dims
        elif not is_gradient and self._dims is not None:
            pairs = zip(self._dims, dims if dims and len(dims) == len(self._dims) else ())
            same = {axis for axis, (a, b) in enumerate(pairs) if a == b}
            varying = set(range(len(self._dims))) - same - self._varying
            self._varying |= varying
            self.changes += bool(varying)
        layout = element.layout
        if layout.is_split and layout.axis >= shift:
            layout = layout.along(layout.axis - shift)
            if not (self.layout.is_split or self._is_fixed):
                self.layout, self.changes = layout, self.changes + 1
        if self.layout.is_split and not (self.layout.matches(layout) or is_gradient):
            axis = self.layout.axis
            if not (dims and axis < len(dims) and sizes.is_multiple(dims[axis], self._rows)):
                self._fix()

    def visit(self, node: Node) -> None:
        inputs, outputs = [REPLICATED] * len(node.inputs), [REPLICATED] * len(node.dtypes)
        dims: list[Any] = [None] * len(node.dtypes)
        found: list[Any] = [None] * len(node.dtypes)
        if node.type not in PORTS:
            self._fix()
        written, read, shift, shape = PORTS.get(node.type, _Ports())
        if written is not None:
            self._write(node, node.inputs[written], shift)
        if self.layout.is_split and self._dims is None:
            self._fix()
        layout = self._shifted(shift)
        element = self._dims and [
            size if self._writes and axis not in self._varying else None
            for axis, size in enumerate(self._dims)
        ]
        if written is not None:
            inputs[written] = layout
        if read is not None:
            outputs[read], found[read] = layout, None if shift else self._value
            dims[read] = None if element is None else [None] * shift + element
        attrs = None
        if layout.is_split:
            local = self.layout.local_sizes(len(element))
            if shape is not None:
                inputs[shape] = local
            if node.type == "TensorListElementShape":
                outputs[0] = local
            if node.attr("element_shape") is not None:
                attrs = {"element_shape": _opened(node.attr("element_shape"), self.layout.axis)}
        node.choice = Choice(inputs, outputs, attrs)
        inference.settle(node, dims, found)

    def _shifted(self, shift: int) -> Layout:
        return self.layout.along(self.layout.axis + shift) if self.layout.is_split else REPLICATED


def _is_gradient(node: Node) -> bool:
    return node.inputs[0].node.type == "TensorArrayGradV3"


def _opened(shape: Any, axis: int) -> Any:
    result = type(shape)()
    result.CopyFrom(shape)
    if not result.unknown_rank:
        result.dim[axis].size = -1
    return result
