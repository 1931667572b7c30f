"""All the workers' Sessions for one Session of the chief's, as the chief commands them."""

from __future__ import annotations

import abc
import itertools
from typing import Any, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import commands, loading
from graphsync.auto.kept import Kept, Turn
from graphsync.auto.settings import Settings
from graphsync.auto.shares import Order, OwnShares, Spec
from graphsync.compat import BaseSession, tf
from graphsync.ops.lowering import waiting
from graphsync.partition.lowering.lowered import Lowered, graph_def_of, shared_nodes, shared_proto
from graphsync.runtime.group import Group
from graphsync.util import errors

_sessions = itertools.count()


class Workers(abc.ABC):
    def __init__(self, size: int, sess: BaseSession) -> None:
        self.size = size
        self.kept = Kept(sess)  # The chief's.

    @abc.abstractmethod
    def load(
        self, plans: Sequence[Lowered], graph_def: tf.GraphDef, devices: Mapping[str, str]
    ) -> None:
        """Adds plans to each Session. `graph_def` has the chief's nodes, but no collectives.

        An executor's variables go on those `devices`.
        """

    @abc.abstractmethod
    def run(
        self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]], turn: Turn
    ) -> list[Any]:
        """Runs a plan, given each worker's feeds.

        If it raises an OpError, `recover` has to follow.
        """

    @abc.abstractmethod
    def recover(self, error: tf.errors.OpError) -> tuple[tf.errors.OpError, bool]:
        """Gets all in step again. Returns the error that began it, and if that is the chief's."""

    @abc.abstractmethod
    def assign(self, names: Sequence[str], values: Sequence[np.ndarray]) -> None:
        """Sets these variables of every executor's."""

    @abc.abstractmethod
    def add_shares(self, specs: Sequence[Spec]) -> None:
        """Gives every worker the nodes for its share of these variables."""

    @abc.abstractmethod
    def order(self, orders: Sequence[Order]) -> list[np.ndarray]:
        """Gives each worker, the chief too, an order for its share.

        Returns the rows that each has read.
        """

    @abc.abstractmethod
    def close(self) -> None: ...


class GroupWorkers(Workers):
    """The executors are the other processes of the job."""

    def __init__(self, group: Group, sess: BaseSession, settings: Settings) -> None:
        super().__init__(group.size(), sess)
        self._group, self._sess, self._settings = group, sess, settings
        self._number, self._is_open = next(_sessions), False
        self._shared: set[str] = set()
        self._runners: dict[str, loading.Runner] = {}
        self._graphs: list[tf.Graph] = []
        self._shares = OwnShares(sess)

    def _open(self) -> None:
        if not self._is_open:
            commands.send_to_all(self._group, commands.Open(self._number, self._settings))
            self._is_open = True

    def load(
        self, plans: Sequence[Lowered], graph_def: tf.GraphDef, devices: Mapping[str, str]
    ) -> None:
        self._open()
        new = [node for node in shared_nodes(plans) if node.name not in self._shared]
        shared = [shared_proto(node, is_chief=False) for node in new]
        for node in shared:
            node.device = devices.get(node.name, node.device)
        portable = loading.Portable(
            graph_def_of(plans, is_chief=False).SerializeToString(),
            [node.SerializeToString() for node in shared],
            [plan.signature(is_chief=False) for plan in plans],
        )
        commands.send_to_all(self._group, commands.Load(self._number, portable))
        signatures = [plan.signature(is_chief=True) for plan in plans]
        self._graphs += loading.add_collectives(graph_def, self._group, signatures)
        compat.extend_session(self._sess, graph_def)
        for signature in signatures:
            self._runners[signature.prefix] = loading.Runner(self._sess, signature, self.kept)
        self._shared.update(node.name for node in shared)

    def run(
        self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]], turn: Turn
    ) -> list[Any]:
        orders = [commands.Run(self._number, lowered.prefix, each, turn) for each in values[1:]]
        commands.send(self._group, orders)
        return self._runners[lowered.prefix].run(values[0], turn)

    def recover(self, error: tf.errors.OpError) -> tuple[tf.errors.OpError, bool]:
        if self._group.engine.failure is not None:
            raise self._group.engine.failure.again() from None
        is_own = not isinstance(error, errors.Error) and not waiting.original_error(error)
        own = (error.error_code, error.message) if is_own else None
        found = filter(None, commands.recover(self._group, own))
        code, message = next(found, (tf.errors.INTERNAL, error.message))
        return tf.errors.exception_type_from_error_code(code)(None, None, message), is_own

    def assign(self, names: Sequence[str], values: Sequence[np.ndarray]) -> None:
        commands.send_values(self._group, self._number, names, values)

    def add_shares(self, specs: Sequence[Spec]) -> None:
        self._open()
        commands.send_to_all(self._group, commands.AddShares(self._number, specs))
        self._shares.add(specs)

    def order(self, orders: Sequence[Order]) -> list[np.ndarray]:
        try:
            commands.send(self._group, [commands.UseShare(self._number, o) for o in orders[1:]])
            return commands.gather_rows(self._group, self._shares.obey(orders[0]))
        except tf.errors.OpError as error:
            raise self.recover(error)[0] from None

    def close(self) -> None:
        if self._is_open and self._group.engine.failure is None:
            try:
                commands.send_to_all(self._group, commands.Close(self._number))
            except errors.PeerFinishedError:  # An executor has failed at the end of the last step.
                commands.recover(self._group, None)
