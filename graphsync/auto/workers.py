"""All the workers' Sessions for one Session of the chief's, as the chief commands them."""

from __future__ import annotations

import abc
import itertools
from typing import Any, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import commands, loading
from graphsync.auto.settings import Settings
from graphsync.compat import tf
from graphsync.ops.lowering import waiting
from graphsync.partition.lowering.lowered import Lowered, shared_proto
from graphsync.runtime.group import Group
from graphsync.util import errors

_sessions = itertools.count()


class Workers(abc.ABC):
    size: int

    @abc.abstractmethod
    def load(self, lowered: Lowered, graph_def: tf.GraphDef, devices: Mapping[str, str]) -> None:
        """Adds a plan to each Session. `graph_def` has the chief's nodes, but no collectives.

        An executor's variables go on those `devices`.
        """

    @abc.abstractmethod
    def run(self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        """With each worker's feeds. If it raises an OpError, `recover` has to follow."""

    @abc.abstractmethod
    def recover(self, error: tf.errors.OpError) -> tuple[tf.errors.OpError, bool]:
        """Gets all in step again. Returns the error that began it, and if that is the chief's."""

    @abc.abstractmethod
    def assign(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Sets these variables of every executor's."""

    @abc.abstractmethod
    def assign_shares(self, names: Sequence[str], values: Sequence[Sequence[np.ndarray]]) -> None:
        """Sets these variables to other values on each executor."""

    @abc.abstractmethod
    def gather_shares(self, names: Sequence[str], own: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Joins the chief's values and those of the executors' variables."""

    @abc.abstractmethod
    def close(self) -> None: ...


class GroupWorkers(Workers):
    """The executors are the other processes of the job."""

    def __init__(self, group: Group, sess: Any, settings: Settings) -> None:
        self.size, self._group, self._sess, self._settings = group.size(), group, sess, settings
        self._number, self._is_open = next(_sessions), False
        self._shared: set[str] = set()
        self._callables: dict[str, Any] = {}
        self._graphs: list[tf.Graph] = []

    def load(self, lowered: Lowered, graph_def: tf.GraphDef, devices: Mapping[str, str]) -> None:
        if not self._is_open:
            commands.send_to_all(self._group, commands.Open(self._number, self._settings))
            self._is_open = True
        shared = [
            shared_proto(n, is_chief=False) for n in lowered.shared if n.name not in self._shared
        ]
        for node in shared:
            node.device = devices.get(node.name, node.device)
        portable = loading.Portable(
            lowered.prefix,
            lowered.graph_def(is_chief=False).SerializeToString(),
            [node.SerializeToString() for node in shared],
            lowered.collectives,
            lowered.placeholders(is_chief=False),
            lowered.targets,
        )
        commands.send_to_all(self._group, commands.Load(self._number, portable))
        self._graphs.append(
            loading.add_collectives(graph_def, self._group, lowered.prefix, lowered.collectives)
        )
        compat.extend_session(self._sess, graph_def)
        self._callables[lowered.prefix] = loading.make_callable(
            self._sess, lowered.placeholders(is_chief=True), lowered.fetches, lowered.targets
        )
        self._shared.update(node.name for node in shared)

    def run(self, lowered: Lowered, values: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        commands.send(
            self._group, [commands.Run(self._number, lowered.prefix, v) for v in values[1:]]
        )
        return self._callables[lowered.prefix](*values[0])

    def recover(self, error: tf.errors.OpError) -> tuple[tf.errors.OpError, bool]:
        if self._group.engine.failure is not None:
            raise self._group.engine.failure.again() from None
        is_own = not isinstance(error, errors.Error) and not waiting.original_error(error)
        own = (error.error_code, error.message) if is_own else None
        found = filter(None, commands.recover(self._group, own))
        code, message = next(found, (tf.errors.INTERNAL, error.message))
        return tf.errors.exception_type_from_error_code(code)(None, None, message), is_own

    def assign(self, names: Sequence[str], values: Sequence[Any]) -> None:
        commands.send_values(self._group, self._number, names, values)

    def assign_shares(self, names: Sequence[str], values: Sequence[Sequence[np.ndarray]]) -> None:
        commands.send(self._group, [commands.AssignShares(self._number, names, v) for v in values])

    def gather_shares(self, names: Sequence[str], own: Sequence[np.ndarray]) -> list[np.ndarray]:
        commands.send_to_all(self._group, commands.GatherShares(self._number, names))
        return commands.gather_values(self._group, own)

    def close(self) -> None:
        if self._is_open and self._group.engine.failure is None:
            try:
                commands.send_to_all(self._group, commands.Close(self._number))
            except errors.PeerFinishedError:  # An executor has failed at the end of the last step.
                commands.recover(self._group, None)
