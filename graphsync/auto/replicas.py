"""The chief's side of a Session that is split: its plans, and the executors' variables."""

from __future__ import annotations

import functools
import itertools
import re
import time
from typing import Any, Container, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import commands, loading
from graphsync.compat import tf
from graphsync.ops import variables
from graphsync.ops.lowering import waiting
from graphsync.partition.nodes import Node
from graphsync.partition.plan import Inputs, Plan
from graphsync.partition.roles import VARIABLES
from graphsync.runtime.group import Group
from graphsync.util import errors

_SHARE_FOR_REFRESHING = 0.001
_sessions = itertools.count()


class Failure(Exception):
    """A split step has failed, and all workers are in step again."""

    def __init__(self, error: tf.errors.OpError, is_final: bool) -> None:
        """Unless it `is_final`, nothing has changed, and the step may be run again."""
        super().__init__(error.message)
        self.error, self.is_final = error, is_final


class Replicas:
    def __init__(self, group: Group, sess: Any, config: Any, spare_pool: int) -> None:
        self.number, self.size = next(_sessions), group.size()
        self.fresh: set[str] = set()  # The variables that the executors have as the chief has.
        # The slots whose values are in the workers' shares, and in no whole variable.
        self.sharded: dict[str, tuple[Node, str]] = {}
        self.drawn: dict[str, np.ndarray] = {}  # In the latest step, outside conds and loops.
        self.variables = loading.Variables(sess)
        self._group, self._sess, self._config, self._spare_pool = group, sess, config, spare_pool
        self._is_open = self._has_written = False
        self._shared: set[str] = set()
        self._plans: dict[Plan, Any] = {}
        self._kept: list[Any] = []
        self._refresh_at = 0.0

    def has(self, plan: Plan) -> bool:
        return plan in self._plans

    def run(self, plan: Plan, inputs: Inputs, rows: int) -> list[Any]:
        group, self._has_written, self.drawn = self._group, False, {}
        try:
            self.load(plan)
            if self.sharded:
                self.gather_slots({node.name for node in plan.variables})
            self._send_variables(plan)
            self._scatter_slots(plan)
            parts = [
                plan.values_for(inputs, rows, rank, group.size()) for rank in range(group.size())
            ]
            commands.send(group, [commands.Run(self.number, plan.prefix, p) for p in parts[1:]])
            return self._plans[plan](*parts[0])
        except tf.errors.OpError as error:
            if group.engine.failure is not None:
                raise group.engine.failure.again() from None
            raise self._recover(plan, error) from None

    def _recover(self, plan: Plan, error: tf.errors.OpError) -> Failure:
        self.fresh.clear()
        is_own = not isinstance(error, errors.Error) and not waiting.original_error(error)
        own = (error.error_code, error.message) if is_own else None
        found = filter(None, commands.recover(self._group, own))
        code, message = next(found, (tf.errors.INTERNAL, error.message))
        culprits = re.findall(r"\{\{node (\S+?)\}\}", message)
        is_final = self._has_written or not plan.on_chief.isdisjoint(culprits[:1] * is_own)
        kind = tf.errors.exception_type_from_error_code(code)
        return Failure(kind(None, None, message.replace(plan.prefix, "")), is_final)

    def load(self, plan: Plan) -> None:
        if plan in self._plans:
            return
        if not self._is_open:
            opening = commands.Open(self.number, self._config.SerializeToString())
            commands.send_to_all(self._group, opening)
            self._is_open = True
        commands.send_to_all(
            self._group, commands.Load(self.number, loading.portable(plan, self._shared))
        )
        graph_def = plan.graph_def(is_chief=True)
        callbacks = {name: self._drawing(node) for name, node in plan.draws.items()}
        callbacks[plan.gate] = functools.partial(setattr, self, "_has_written", True)
        for node in graph_def.node:
            if node.name in callbacks:
                node.attr["token"].s = compat.register_callback(self, callbacks[node.name]).encode()
        shares = [node for node in graph_def.node if node.op in VARIABLES]
        wholes = [node.op.node_def for node in [*plan.variables, *plan.shares]]
        self.variables.add(graph_def, shares + wholes)
        self._kept.append(
            loading.add_collectives(graph_def, self._group, plan.prefix, plan.collectives)
        )
        compat.extend_session(self._sess, graph_def)
        feeds = plan.placeholders(is_chief=True)
        self._plans[plan] = loading.make_callable(self._sess, feeds, plan.fetches, plan.targets)
        self._shared.update(node.name for node in plan.variables)

    def _drawing(self, node: Node) -> Any:
        """A kernel keeps a count of its own in each Session, so the script's node has to draw."""
        feeds = [tensor.name for tensor in node.op.inputs]
        fetches, distinct = [tensor.name for tensor in node.tensors], list(dict.fromkeys(feeds))
        run = loading.make_callable(self._sess, distinct, fetches, pool=self._spare_pool)

        def draw(*given: Any) -> list[Any]:
            results = run(*(np.asarray(given[feeds.index(name)]) for name in distinct))
            self.drawn.update(zip(fetches * (not node.context), map(np.asarray, results)))
            return results

        return draw

    def _send_variables(self, plan: Plan) -> None:
        """Now and then all of them: a GPU does not repeat every update bit for bit."""
        began = time.monotonic()
        if began > self._refresh_at:
            self.fresh.clear()
        is_all = not self.fresh
        stale: Sequence[Node] = [node for node in plan.variables if node.name not in self.fresh]
        for batch in variables.batches(stale, _bytes_of) if stale else ():
            names = [node.name for node in batch]
            commands.send_values(self._group, self.number, names, self.variables.read(names))
            self.fresh.update(names)
        if is_all:
            self._refresh_at = began + (time.monotonic() - began) / _SHARE_FOR_REFRESHING

    def _scatter_slots(self, plan: Plan) -> None:
        missing = [slot for slot in plan.shares if slot.name not in self.sharded]
        for batch in variables.batches(missing, _bytes_of):
            names = [plan.shares[slot] for slot in batch]
            wholes = self.variables.read([slot.name for slot in batch])
            own, *others = zip(*(np.array_split(np.ravel(each), self.size) for each in wholes))
            commands.send(
                self._group, [commands.AssignShares(self.number, names, o) for o in others]
            )
            self.variables.assign(names, list(map(np.array, own)))
            self.sharded.update((slot.name, (slot, plan.shares[slot])) for slot in batch)

    def gather_slots(self, names: Container[str] | None = None) -> None:
        """Makes the chief's own variables right again: those, or all."""
        wanted = [pair for name, pair in self.sharded.items() if names is None or name in names]
        for batch in variables.batches(wanted, lambda pair: _bytes_of(pair[0])):
            slots, shares = zip(*batch)
            commands.send_to_all(self._group, commands.GatherShares(self.number, shares))
            flat = commands.gather_values(self._group, self.variables.read(shares))
            shapes = [tf.TensorShape(slot.attr("shape")).as_list() for slot in slots]
            self.variables.assign(
                [slot.name for slot in slots], list(map(np.reshape, flat, shapes))
            )
            for slot in slots:
                del self.sharded[slot.name]
                self.fresh.discard(slot.name)

    def close(self) -> None:
        if self._is_open and self._group.engine.failure is None:
            try:
                commands.send_to_all(self._group, commands.Close(self.number))
            except errors.PeerFinishedError:  # An executor has failed at the end of the last step.
                commands.recover(self._group, None)


def _bytes_of(variable: Node) -> int:
    return variables.bytes_of(variable.attr("dtype"), variable.attr("shape"))
