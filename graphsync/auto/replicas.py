"""Runs plans in one Session of the chief's, and in the executors' replicas of that Session."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple, NoReturn, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.auto import loading
from graphsync.auto.journal import Callbacks
from graphsync.auto.kept import Turn
from graphsync.auto.store import Store
from graphsync.auto.workers import Workers
from graphsync.compat import BaseSession, Graph, tf
from graphsync.partition.layouts import Position
from graphsync.partition.lowering.lowered import (
    NEW_BRANCH,
    Lowered,
    graph_def_of,
    shared_nodes,
    shared_proto,
)
from graphsync.partition.step.nodes import Node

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


class _Needs(NamedTuple):
    """The variables of the plans that were loaded together, by name."""

    whole: Sequence[str]
    in_shares: Sequence[str]


class Replicas:
    def __init__(
        self, sess: BaseSession, workers: Workers, callbacks: Callbacks, graph: Graph | None = None
    ) -> None:
        """`graph` is the script's, for a scratch Session that does not have it."""
        self.workers = workers
        self.store = Store(sess, workers)
        self._sess, self._callbacks, self._scripts_graph = sess, callbacks, graph
        self._known: set[str] = set()  # The script's nodes that have been prepared for.
        self._loaded: dict[str, _Needs] = {}  # By prefix.
        self._alone: dict[str, loading.Runner] = {}  # The plans that the chief runs by itself.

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
                proto.device = self.store.devices.get(proto.name, proto.device)
            added.node.extend(protos)
        self.store.add([node.op for node in shared if node.type in VARIABLES], added)
        if graph_def is None and added.node:
            compat.extend_session(self._sess, added)

    def _graph_def(self, plans: Sequence[Lowered]) -> tf.GraphDef:
        graph_def = graph_def_of(plans, is_chief=True)
        self._callbacks.bind(plans, graph_def, self)
        self.prepare(shared_nodes(plans), graph_def)
        if self._scripts_graph is not None and _calls_functions(graph_def):
            graph_def.library.MergeFrom(compat.graph_def_as_built(self._scripts_graph).library)
        return graph_def

    def load(self, plans: Sequence[Lowered], is_alone: bool) -> None:
        """Adds plans to the chief's Session.

        Unless it runs them alone, the executors get them too.
        """
        shares = {node: layout for plan in plans for node, layout in plan.shares.items()}
        if shares:
            self.prepare(list(shares))
            self.store.add_shares({node.name: layout for node, layout in shares.items()})
        graph_def = self._graph_def(plans)
        if is_alone:
            compat.extend_session(self._sess, graph_def)
            for plan in plans:
                signature = plan.signature(is_chief=True)
                self._alone[plan.prefix] = loading.Runner(self._sess, signature, self.workers.kept)
        else:
            try:
                self.workers.load(plans, graph_def, self.store.devices)
            except tf.errors.OpError as error:
                raise self._recovered(error, plans[0]) from None
        whole = dict.fromkeys(node.name for plan in plans for node in plan.variables)
        needs = _Needs(list(whole), [node.name for node in shares])
        self._loaded.update((plan.prefix, needs) for plan in plans)

    def run_alone(self, lowered: Lowered, inputs: Mapping[str, np.ndarray]) -> list[Any]:
        """Runs a copy of the whole step on the chief. It raises the op's own error."""
        try:
            values = lowered.values_for(inputs, {}, Position())
            return self._alone[lowered.prefix].run(values, _ONLY_TURN)
        except tf.errors.OpError as error:
            raise without_prefix(error, lowered.prefix) from None

    def run(
        self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]], turn: Turn = _ONLY_TURN
    ) -> list[Any]:
        """Runs a plan, given each worker's feeds. It raises a Failure."""
        if not self.has(lowered):
            self.load([lowered], is_alone=False)
        needs, runner = self._loaded[lowered.prefix], self._alone.get(lowered.prefix)
        if turn.begins_step:
            self.store.gather(needs.whole)
            self.store.scatter(name for name in needs.in_shares if name not in self.store.lasting)
        try:
            if runner is not None:
                return runner.run(values[0], turn)
            if turn.begins_step:
                self.store.send(needs.whole)
            return self.workers.run(lowered, values, turn)
        except tf.errors.OpError as error:
            if runner is not None:
                raise Failure(without_prefix(error, lowered.prefix), is_on_chief=True) from None
            raise self._recovered(error, lowered) from None

    def _recovered(self, error: tf.errors.OpError, lowered: Lowered) -> Failure:
        self.store.fresh.clear()
        first, is_own = self.workers.recover(error)
        culprits = re.findall(r"\{\{node (\S+?)\}\}", first.message)[:1]
        is_on_chief = is_own and any(name in lowered.on_chief for name in culprits)
        return Failure(without_prefix(first, lowered.prefix), is_on_chief)


def _calls_functions(graph_def: tf.GraphDef) -> bool:
    examples = {node.op: node for node in graph_def.node}
    return any(
        not hasattr(tf.raw_ops, op_type) or any(a.HasField("func") for a in node.attr.values())
        for op_type, node in examples.items()
    )
