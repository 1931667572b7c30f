"""Runs plans in one Session of the chief's, and keeps the executors' variables equal to its own."""

from __future__ import annotations

import re
import time
from typing import Any, Container, Mapping, NoReturn, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.auto import loading
from graphsync.auto.journal import Callbacks
from graphsync.auto.kept import Turn
from graphsync.auto.workers import Workers
from graphsync.compat import Graph, tf
from graphsync.ops import reducescatter, variables
from graphsync.partition.lowering.lowered import (
    NEW_BRANCH,
    Lowered,
    graph_def_of,
    shared_nodes,
    shared_proto,
)
from graphsync.partition.step.nodes import Node

_SHARE_FOR_REFRESHING = 0.001
_ONLY_TURN = Turn()


class Failure(Exception):
    """A split step has failed, and all workers are in step again."""

    def __init__(self, error: tf.errors.OpError, is_on_chief: bool) -> None:
        super().__init__(error.message)
        self.error = error
        self.is_on_chief = is_on_chief  # In an op that only the chief runs, on whole tensors.
        self.is_new_branch = NEW_BRANCH in error.message

    def raise_error(self) -> NoReturn:
        raise self.error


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
        self._loaded: dict[str, Sequence[Node]] = {}  # By prefix: the variables that it needs.
        self._alone: dict[str, loading.Runner] = {}  # The plans that the chief runs by itself.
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

    def _graph_def(self, plans: Sequence[Lowered]) -> tf.GraphDef:
        graph_def = graph_def_of(plans, is_chief=True)
        self._callbacks.bind(plans, graph_def, self)
        self.variables.add(graph_def, loading.shares_in(graph_def))
        self.prepare(shared_nodes(plans), graph_def)
        if self._scripts_graph is not None and _calls_functions(graph_def):
            graph_def.library.MergeFrom(compat.graph_def_as_built(self._scripts_graph).library)
        return graph_def

    def load(self, plans: Sequence[Lowered], is_alone: bool) -> None:
        """Into the chief's Session, and unless it runs them alone, into the executors' too."""
        graph_def = self._graph_def(plans)
        if is_alone:
            compat.extend_session(self._sess, graph_def)
            for plan in plans:
                signature = plan.signature(is_chief=True)
                self._alone[plan.prefix] = loading.Runner(self._sess, signature, self.workers.kept)
        else:
            try:
                self.workers.load(plans, graph_def, self.devices)
            except tf.errors.OpError as error:
                raise self._recovered(error, plans[0]) from None
        self._loaded.update((plan.prefix, plan.variables) for plan in plans)

    def run_alone(self, lowered: Lowered, inputs: Mapping[str, np.ndarray]) -> list[Any]:
        """A copy of the whole step. It raises the op's own error."""
        try:
            values = lowered.values_for(inputs, {}, 0, 1, is_chief=True)
            return self._alone[lowered.prefix].run(values, _ONLY_TURN)
        except tf.errors.OpError as error:
            raise without_prefix(error, lowered.prefix) from None

    def run(
        self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]], turn: Turn = _ONLY_TURN
    ) -> list[Any]:
        """With each worker's feeds. It raises a Failure."""
        if not self.has(lowered):
            self.load([lowered], is_alone=False)
        whole, runner = self._loaded[lowered.prefix], self._alone.get(lowered.prefix)
        try:
            if self.sharded:
                self.gather_slots({node.name for node in whole})
            if runner is not None:
                return runner.run(values[0], turn)
            self._send_variables(whole)
            self._scatter_slots(lowered)
            return self.workers.run(lowered, values, turn)
        except tf.errors.OpError as error:
            if runner is not None:
                raise Failure(without_prefix(error, lowered.prefix), is_on_chief=True) from None
            raise self._recovered(error, lowered) from None

    def _recovered(self, error: tf.errors.OpError, lowered: Lowered) -> Failure:
        self.fresh.clear()
        first, is_own = self.workers.recover(error)
        culprits = re.findall(r"\{\{node (\S+?)\}\}", first.message)[:1]
        is_on_chief = is_own and any(name in lowered.on_chief for name in culprits)
        return Failure(without_prefix(first, lowered.prefix), is_on_chief)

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
    return variables.bytes_held_by(variable.op)
