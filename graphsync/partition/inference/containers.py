"""Where the ops of TensorArrays, TensorLists, stacks and optionals have their elements."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from graphsync.partition.rules.op import Fact
from graphsync.partition.sizes import Size
from graphsync.partition.step.nodes import Node


class Ports(NamedTuple):
    written: int | None = None  # The input with an element,
    read: int | None = None  # or the output.
    is_stacked: bool = False  # That tensor has many elements, along its first axis.
    shape: int | None = None  # The input with the shape of an element.


_PORTS = {
    "StackV2": Ports(),
    "StackPushV2": Ports(written=1, read=0),
    "StackPopV2": Ports(read=0),
    "TensorArrayV3": Ports(),
    "TensorArrayGradV3": Ports(),
    "TensorArraySizeV3": Ports(),
    "TensorArrayCloseV3": Ports(),
    "TensorArrayWriteV3": Ports(written=2),
    "TensorArrayReadV3": Ports(read=0),
    "TensorArrayScatterV3": Ports(written=2, is_stacked=True),
    "TensorArrayGatherV3": Ports(read=0, is_stacked=True),
    "EmptyTensorList": Ports(shape=0),
    "TensorListReserve": Ports(shape=0),
    "TensorListFromTensor": Ports(written=0, is_stacked=True, shape=1),
    "TensorListScatter": Ports(written=0, is_stacked=True, shape=2),
    "TensorListScatterV2": Ports(written=0, is_stacked=True, shape=2),
    "TensorListScatterIntoExistingList": Ports(written=1, is_stacked=True),
    "TensorListStack": Ports(read=0, is_stacked=True, shape=1),
    "TensorListGather": Ports(read=0, is_stacked=True, shape=2),
    "TensorListSetItem": Ports(written=2),
    "TensorListGetItem": Ports(read=0, shape=2),
    "TensorListPushBack": Ports(written=1),
    "TensorListPopBack": Ports(read=1, shape=1),
    "TensorListLength": Ports(),
    "TensorListElementShape": Ports(),
    "TensorListResize": Ports(),
    "OptionalFromValue": Ports(written=0),
    "OptionalGetValue": Ports(read=0),
    "OptionalNone": Ports(),
    "OptionalHasValue": Ports(),
    "AddN": Ports(),
    "ZerosLike": Ports(),
}
TYPES = frozenset(_PORTS)
PUSHES = ("StackPushV2", "TensorListPushBack", "OptionalFromValue")
COUNTS = ("TensorArraySizeV3", "TensorListLength")


def ports_of(node: Node) -> Ports | None:
    """Where the op has its elements, or None for an unknown op, whose container stays whole."""
    if node.type.startswith("Optional") and max(len(node.inputs), len(node.dtypes)) > 1:
        return None
    return _PORTS.get(node.type)


def length_told_by(node: Node, inputs: Sequence[Fact]) -> Size | None:
    """The number of elements, if the op makes a container that is meant to have so many."""
    told = None
    if node.type == "TensorArrayV3":
        told = inputs[0].value
    elif node.type == "TensorListReserve":
        told = inputs[1].value
    elif node.type == "TensorListFromTensor":
        told = inputs[0].dims
    return told[0] if told else None
