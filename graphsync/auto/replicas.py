"""Runs plans in one Session of the chief's, and keeps the executors' variables equal to its own."""

from __future__ import annotations

import re
import time
from typing import Any, Container, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.auto import loading
from graphsync.auto.journal import Callbacks
from graphsync.auto.workers import Workers
from graphsync.compat import Graph, tf
from graphsync.ops import reducescatter, variables
from graphsync.partition.lowering.lowered import NEW_BRANCH, Lowered, shared_proto
from graphsync.partition.step.nodes import Node

_SHARE_FOR_REFRESHING = 0.001


class Failure(Exception):
    """A split step has failed, and all workers are in step again."""

    def __init__(self, error: tf.errors.OpError, is_on_chief: bool) -> None:
        super().__init__(error.message)
        self.error = error
        self.is_on_chief = is_on_chief  # In an op that only the chief runs, on whole tensors.
        self.is_new_branch = NEW_BRANCH in error.message


def without_prefix(error: tf.errors.OpError, prefix: str) -> tf.errors.OpError:
    """The same error, with the script's names for the nodes."""
    return type(error)(None, None, error.message.replace(prefix, ""))


class Replicas:
    def __init__(
        self, sess: Any, workers: Workers, callbacks: Callbacks, graph: Graph = None
    ) -> None:
        """`graph` is the script's, for a scratch Session that does not have it."""
        self.workers = workers
        self.fresh: set[str] = set()  # The variables that the executors have as the chief has.
        # The slots whose values are in the workers' shares, and in no whole variable.
        self.sharded: dict[str, tuple[Node, str]] = {}
        self.variables = loading.Variables(sess)
        self.devices: dict[str, str] = {}  # Of the script's variables, where it has a choice.
        self._sess, self._callbacks, self._scripts_graph = sess, callbacks, graph
        self._known: set[str] = set()  # The script's nodes that have been prepared for.
        self._loaded: dict[str, Any] = {}
        self._refresh_at = 0.0

    def has(self, lowered: Lowered) -> bool:
        return lowered.prefix in self._loaded

    def prepare(self, shared: Sequence[Node], graph_def: tf.GraphDef | None = None) -> None:
        """Makes these variables readable: at once, or when that GraphDef is added."""
        added = tf.GraphDef() if graph_def is None else graph_def
        protos = [
            shared_proto(node, is_chief=True) for node in shared if node.name not in self._known
        ]
        self._known.update(proto.name for proto in protos)
        if self._scripts_graph is not None:
            for proto in protos:
                proto.device = self.devices.get(proto.name, proto.device)
            added.node.extend(protos)
        self.variables.add(added, [proto for proto in protos if proto.op in VARIABLES])
        if graph_def is None and added.node:
            compat.extend_session(self._sess, added)

    def _graph_def(self, lowered: Lowered) -> tf.GraphDef:
        graph_def = lowered.graph_def(is_chief=True)
        self._callbacks.bind(lowered, graph_def, self)
        self.variables.add(graph_def, [node for node in graph_def.node if node.op in VARIABLES])
        self.prepare(lowered.shared, graph_def)
        if self._scripts_graph is not None and _calls_functions(graph_def):
            graph_def.library.MergeFrom(compat.graph_def_as_built(self._scripts_graph).library)
        return graph_def

    def load_alone(self, lowered: Lowered) -> None:
        """Adds a copy of the whole step to the chief's Session."""
        compat.extend_session(self._sess, self._graph_def(lowered))
        self._loaded[lowered.prefix] = loading.make_callable(
            self._sess, lowered.placeholders(is_chief=True), lowered.fetches, lowered.targets
        )

    def run_alone(self, lowered: Lowered, inputs: Mapping[str, np.ndarray]) -> list[Any]:
        try:
            return self._loaded[lowered.prefix](*lowered.values_for(inputs, {}, 0, 1))
        except tf.errors.OpError as error:
            raise without_prefix(error, lowered.prefix) from None

    def run(self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        """With each worker's feeds."""
        try:
            if not self.has(lowered):
                self.workers.load(lowered, self._graph_def(lowered), self.devices)
                self._loaded[lowered.prefix] = lowered.variables
            whole = self._loaded[lowered.prefix]
            if self.sharded:
                self.gather_slots({node.name for node in whole})
            self._send_variables(whole)
            self._scatter_slots(lowered)
            return self.workers.run(lowered, values)
        except tf.errors.OpError as error:
            self.fresh.clear()
            first, is_own = self.workers.recover(error)
            culprits = re.findall(r"\{\{node (\S+?)\}\}", first.message)[:1]
            is_on_chief = is_own and any(name in lowered.on_chief for name in culprits)
            raise Failure(without_prefix(first, lowered.prefix), is_on_chief) from None

    def _send_variables(self, needed: Sequence[Node]) -> None:
        """Now and then all of them: a GPU does not repeat every update bit for bit."""
        began = time.monotonic()
        if began > self._refresh_at:
            self.fresh.clear()
        is_all = not self.fresh
        stale = [node for node in needed if node.name not in self.fresh]
        if stale:
            for batch in variables.batches(stale, bytes_of):
                names = [node.name for node in batch]
                self.workers.assign(names, self.variables.read(names))
                self.fresh.update(names)
        if is_all:
            self._refresh_at = began + (time.monotonic() - began) / _SHARE_FOR_REFRESHING

    def _scatter_slots(self, lowered: Lowered) -> None:
        size, shares = self.workers.size, lowered.shares
        missing = [slot for slot in shares if slot.name not in self.sharded]
        for batch in variables.batches(missing, bytes_of):
            names = [shares[slot] for slot in batch]
            wholes = list(map(np.ravel, self.variables.read([slot.name for slot in batch])))
            own, *others = (
                [each[slice(*reducescatter.bounds(each.size, rank, size))] for each in wholes]
                for rank in range(size)
            )
            self.workers.assign_shares(names, others)
            self.variables.assign(names, list(map(np.array, own)))
            self.sharded.update((slot.name, (slot, shares[slot])) for slot in batch)

    def gather_slots(self, names: Container[str] | None = None) -> None:
        """Makes the chief's own variables right again: those, or all."""
        wanted = [pair for name, pair in self.sharded.items() if names is None or name in names]
        for batch in variables.batches(wanted, lambda pair: bytes_of(pair[0])):
            slots, shares = zip(*batch)
            flat = self.workers.gather_shares(shares, self.variables.read(shares))
            shapes = [tf.TensorShape(slot.attr("shape")).as_list() for slot in slots]
            self.variables.assign(
                [slot.name for slot in slots], list(map(np.reshape, flat, shapes))
            )
            for slot in slots:
                del self.sharded[slot.name]
                self.fresh.discard(slot.name)

    def copies_of(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Of the chief's variables. A fetched array may share its variable's memory."""
        return dict(zip(names, map(np.array, self.variables.read(names))))

    def restore(self, values: Mapping[str, np.ndarray]) -> None:
        self.variables.assign(list(values), list(map(np.array, values.values())))
        self.fresh.difference_update(values)


def _calls_functions(graph_def: tf.GraphDef) -> bool:
    examples = {node.op: node for node in graph_def.node}
    return any(
        not hasattr(tf.raw_ops, op_type) or any(a.HasField("func") for a in node.attr.values())
        for op_type, node in examples.items()
    )


def bytes_of(variable: Node) -> int:
    return variables.bytes_of(variable.attr("dtype"), variable.attr("shape"))
