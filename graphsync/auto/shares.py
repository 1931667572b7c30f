"""One worker's shares of the variables that are split, and how they are read and written."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, SessionCallable, tf
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.extension import Extension
from graphsync.partition.layouts import Share
from graphsync.partition.lowering.lowered import SHARE


class Spec(NamedTuple):
    """What a worker needs to know to hold a share of one of the script's variables."""

    name: str
    op_type: str
    dtype: int
    layout: Share
    device: str


class Order(NamedTuple):
    """What a worker is to do with one of its shares. Places count the share's rows."""

    name: str
    first: int
    end: int
    rows: np.ndarray | None = None  # They are written. With none, the run is read,
    resizes: bool = False  # unless the share is to become `end` rows of zeros.


class OwnShares:
    def __init__(self, sess: BaseSession, prefix: str = "") -> None:
        """Plans find the share of a variable `name` in the node `prefix + SHARE + name`."""
        self._sess, self._prefix = sess, prefix
        self._groups: dict[str, tuple[_Group, int]] = {}

    def add(self, specs: Sequence[Spec]) -> None:
        nodes, groups = Extension(), []
        by_dtype = sorted(specs, key=lambda spec: spec.dtype)
        for _, members in itertools.groupby(by_dtype, key=lambda spec: spec.dtype):
            groups.append(_Group(self._sess, nodes, list(members), self._prefix))
        compat.extend_session(self._sess, nodes.graph_def)
        for group in groups:
            self._groups.update((spec.name, (group, n)) for n, spec in enumerate(group.specs))

    def obey(self, order: Order) -> np.ndarray | None:
        group, number = self._groups[order.name]
        return group.obey(number, order)


class _Group:
    """Shares of one dtype. One callable serves all, as each takes as long to make as a step's."""

    def __init__(
        self, sess: BaseSession, nodes: Extension, specs: Sequence[Spec], prefix: str
    ) -> None:
        self.specs = specs
        self._sess, self._nodes, self._dtype = sess, nodes, tf.as_dtype(specs[0].dtype)
        self._which, self._first, self._end = (
            nodes.add("Placeholder", [], "", dtype=tf.int32) for _ in range(3)
        )
        self._rows = nodes.add("Placeholder", [], "", dtype=self._dtype)
        self._resizes: list[str] = []
        self._writes: list[str] = []
        reads = [self._add(number, spec, prefix) for number, spec in enumerate(specs)]
        self._read = nodes.add("Merge", reads, "", T=self._dtype, N=len(reads))
        self._callables: dict[str, SessionCallable] = {}

    def _add(self, number: int, spec: Spec, prefix: str) -> str:
        """Adds one share's nodes, which are dead unless `_which` is its number.

        Returns its read.
        """
        nodes, dtype, device = self._nodes, self._dtype, spec.device
        name = prefix + SHARE + spec.name
        attrs = {"dtype": dtype, "shape": tf.TensorShape(None), "shared_name": name}
        values = {key: compat.attr_value(value) for key, value in attrs.items()}
        variable = nodes.graph_def.node.add(name=name, op=spec.op_type, device=device, attr=values)
        is_chosen = nodes.add("Equal", [self._which, nodes.constant(number, "")], "", T=tf.int32)
        first, end = (
            nodes.add("Switch", [bound, is_chosen], "", T=tf.int32) + ":1"
            for bound in (self._first, self._end)
        )
        begin, stop = (nodes.reshape(bound, tf.int32, [1], "") for bound in (first, end))

        shape = nodes.concat([stop, nodes.constant(spec.layout.row_shape, "")], tf.int32, "")
        zeros = nodes.add("Fill", [shape, nodes.constant(0, device, dtype)], device, T=dtype)
        self._resizes.append(nodes.assign(variable, zeros))

        is_resource = spec.op_type == "VarHandleOp"
        write = "ResourceStridedSliceAssign" if is_resource else "StridedSliceAssign"
        inputs = [name, begin, stop, nodes.constant([1], ""), self._rows]
        self._writes.append(nodes.add(write, inputs, device, T=dtype, Index=tf.int32))

        if is_resource:  # Once it has been written in part, a plain read would copy all of it.
            ids = nodes.add("Range", [first, end, nodes.constant(1, "")], "", Tidx=tf.int32)
            return nodes.add("ResourceGather", [name, ids], device, dtype=dtype, Tindices=tf.int32)
        inputs = [name, begin, stop, nodes.constant([1], "")]
        return nodes.add("StridedSlice", inputs, device, T=dtype, Index=tf.int32)

    def obey(self, number: int, order: Order) -> np.ndarray | None:
        feeds = [self._which, self._first, self._end]
        values = [np.array(each, np.int32) for each in (number, order.first, order.end)]
        if order.resizes:
            self._callable("resize", feeds, targets=self._resizes)(*values)
        elif order.rows is None:
            return self._callable("read", feeds, fetches=[self._read])(*values)[0]
        elif order.end > order.first:
            self._callable("write", [*feeds, self._rows], targets=self._writes)(*values, order.rows)
        return None

    def _callable(self, key: str, feeds: Sequence[str], **wanted: Sequence[str]) -> SessionCallable:
        if key not in self._callables:
            self._callables[key] = extension.make_callable(self._sess, feeds, **wanted)
        return self._callables[key]
