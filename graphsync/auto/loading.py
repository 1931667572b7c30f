"""Adds a plan to a worker's Session, with graphsync's collectives where it asks for them."""

from __future__ import annotations

import contextlib
from typing import Any, Hashable, Iterable, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto.kept import Kept, Turn
from graphsync.cluster import memory
from graphsync.compat import BaseSession, Graph, SessionCallable, Tensor, tf
from graphsync.ops.allgather import Allgather
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.alltoall import alltoall
from graphsync.ops.lowering import extension, lower, step
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.reducescatter import Reducescatter
from graphsync.partition.lowering.lowered import Signature
from graphsync.partition.lowering.writer import STEP_ID, Collective
from graphsync.runtime.group import Group

_KIND = "split_step"


class Portable(NamedTuple):
    """Some plans, as an executor needs them."""

    graph_def: bytes
    shared: Sequence[bytes]  # Nodes that it may have from an earlier plan.
    signatures: Sequence[Signature]


class Runner:
    """Runs one plan in a Session that has its nodes."""

    def __init__(self, sess: BaseSession, signature: Signature, kept: Kept) -> None:
        self._crossing, self._kept = signature.crossing, kept
        self._call = extension.make_callable(
            sess, signature.feeds, signature.fetches, signature.targets
        )

    def run(self, values: Sequence[np.ndarray], turn: Turn) -> list[Any]:
        if self._crossing is None:
            return self._call(*values)
        with memory.without_gaps() if turn.is_tight else contextlib.nullcontext():
            fetched = self._call(*values, *self._kept.feeds(self._crossing, turn))
        self._kept.store(self._crossing, turn, fetched)
        return fetched[len(self._crossing.keeps) :]


def add_collectives(
    graph_def: tf.GraphDef, group: Group, signatures: Sequence[Signature]
) -> list[Graph]:
    """Adds the plans' collectives to the GraphDef.

    Returns the graphs in which they were built, which have to live as long as the nodes are run.
    """
    wanted = [each for each in signatures if each.collectives]
    return [_add_collectives(graph_def, group, each.prefix, each.collectives) for each in wanted]


def _add_collectives(
    graph_def: tf.GraphDef, group: Group, prefix: str, collectives: Sequence[Collective]
) -> Graph:
    names: dict[str, str] = {}

    def stand_in(tensor: str, dtype: tf.DType, device: str = "") -> Tensor:
        with tf.device(device):
            placeholder = tf.placeholder(dtype)
        names[placeholder.op.name] = tensor
        return placeholder

    with tf.Graph().as_default() as graph:
        state, step_id = state_of(graph), step.step_id(group)
        results = {prefix + STEP_ID: step_id}
        for number, wanted in enumerate(collectives):
            name, dtypes = f"{prefix}{number}", list(map(tf.as_dtype, wanted.dtypes))
            collective: Any = Allgather(group, name, _KIND)
            if wanted.op == "scatter":
                collective = Reducescatter(group, "sum", name, _KIND)
            elif wanted.op != "gather":
                collective = Allreduce(group, wanted.op, name, _KIND)
            given = [stand_in(*pair, wanted.device) for pair in zip(wanted.inputs, dtypes)]
            if wanted.op == "alltoall":
                outputs = list(alltoall(*given, name=name, group=group))
            elif wanted.step_id is None:
                outputs = lower.lower(collective, given)
            else:  # Only this way builds no node that would be outside the loop.
                state.step_id = stand_in(wanted.step_id, tf.float64)
                outputs = lower.through_python(collective, given, dtypes)
                state.step_id = step_id
            results.update(zip(wanted.outputs, outputs))

    def renamed(tensor: str) -> str:
        mark = "^" if tensor.startswith("^") else ""
        return names.get(tensor) or f"{mark}{prefix}collectives/{tensor[len(mark) :]}"

    built = compat.graph_def_as_built(graph)
    graph_def.library.MergeFrom(built.library)
    for node in built.node:
        if node.name not in names:
            node.name, node.input[:] = renamed(node.name), list(map(renamed, node.input))
            if compat.COLOCATION in node.attr:
                del node.attr[compat.COLOCATION]
            graph_def.node.append(node)
    for name, tensor in results.items():
        add_node(graph_def, name, "Identity", [renamed(tensor.name)], T=tensor.dtype)
    return graph


def add_node(
    graph_def: tf.GraphDef, name: str, kind: str, inputs: Sequence[str], **attrs: Any
) -> None:
    node = graph_def.node.add(name=name, op=kind, input=inputs)
    for key, value in attrs.items():
        node.attr[key].CopyFrom(compat.attr_value(value))


class Variables:
    """Reads and assigns a Session's variables by name, with nodes that its Graph never sees."""

    def __init__(self, sess: BaseSession) -> None:
        self._sess = sess
        self._nodes: dict[str, _Access] = {}
        self._callables: dict[Hashable, SessionCallable] = {}

    def add(self, graph_def: tf.GraphDef, variables: Iterable[tf.NodeDef]) -> None:
        """Puts the nodes for these into a GraphDef that is about to be added to the Session."""
        nodes = Extension()
        for given in variables:
            if given.name not in self._nodes:
                variable = tf.NodeDef(name=given.name, op=given.op, attr=given.attr)  # Any device.
                value = nodes.add("Placeholder", [], "", dtype=extension.dtype_of(variable))
                self._nodes[variable.name] = _Access(
                    nodes.read(variable),
                    value,
                    nodes.assign(variable, value),
                    nodes.is_initialized(variable),
                )
        graph_def.MergeFrom(nodes.graph_def)

    def devices(self, names: Sequence[str]) -> dict[str, str]:
        """Where TensorFlow has placed them, as "/device:GPU:0". None of them is read."""
        metadata = tf.RunMetadata()
        options = tf.RunOptions(output_partition_graphs=True)
        extension.make_callable(self._sess, targets=names, options=options)(run_metadata=metadata)
        specs = {
            node.name: tf.DeviceSpec.from_string(node.device)
            for graph in metadata.partition_graphs
            for node in graph.node
        }
        return {name: f"/device:{specs[name].device_type}:0" for name in names if name in specs}

    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        return self._run(fetches=tuple(self._nodes[name].read for name in names))

    def are_initialized(self, names: Sequence[str]) -> list[bool]:
        return self._run(fetches=tuple(self._nodes[name].is_initialized for name in names))

    def assign(self, names: Sequence[str], values: Sequence[np.ndarray]) -> None:
        nodes = [self._nodes[name] for name in names]
        self._run(tuple(n.value for n in nodes), (), tuple(n.assign for n in nodes), values)

    def _run(
        self,
        feeds: tuple[str, ...] = (),
        fetches: tuple[str, ...] = (),
        targets: tuple[str, ...] = (),
        values: Sequence[np.ndarray] = (),
    ) -> list[Any]:
        key = feeds, fetches, targets
        if key not in self._callables:
            self._callables[key] = extension.make_callable(self._sess, *key)
        return self._callables[key](*values)


class _Access(NamedTuple):
    """The nodes for one variable."""

    read: str
    value: str
    assign: str
    is_initialized: str
