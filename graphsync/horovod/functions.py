"""Broadcasting variables and objects."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import graphsync as gs
from graphsync import compat
from graphsync.compat import BaseSession, Operation, Tensor, Variable, tf
from graphsync.horovod import names
from graphsync.horovod.errors import ArgumentError
from graphsync.horovod.process_sets import ProcessSet, global_process_set, group_of
from graphsync.ops.broadcast import send_variables
from graphsync.ops.variables import listed
from graphsync.runtime import api
from graphsync.session.hooks import chief_trains
from graphsync.session.stopping import StopTogetherHook


class _EagerError(RuntimeError, ValueError):
    """Horovod raises RuntimeError for a call that needs a graph, and graphsync ValueError."""


def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Operation | None:
    return broadcast_listed(
        listed(variables), root_rank, process_set, not compat.is_eager_outside()
    )


def broadcast_listed(
    chosen: list[Variable], root: int, process_set: ProcessSet, by_name: bool
) -> Operation | None:
    """Broadcasts variables.

    Those of a Keras optimizer cannot go `by_name`: loading renames them.
    """
    group, name = group_of(process_set), names.op_name("Broadcast", None)
    return send_variables(group, chosen, checked_root(root, group), name, by_name)


def broadcast_(
    variables: Iterable[Variable],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Broadcasts into the variables, and gives their new values."""
    group, given = group_of(process_set), list(variables)
    if len({isinstance(variable, compat.ResourceVariable) for variable in given}) > 1:
        raise ValueError("the variables must all be resource variables, or all reference variables")
    name = names.op_name("BroadcastInplace", name)
    done = gs.broadcast_variables(given, checked_root(root_rank, group), name=name, group=group)
    with tf.control_dependencies(None if done is None else [done]):
        return [getattr(v, "read_value", lambda v=v: tf.convert_to_tensor(v))() for v in given]


def checked_root(root_rank: int, group: gs.Group) -> int:
    if root_rank not in group.ranks:
        raise ArgumentError(f"root_rank must be one of {group.ranks}: got {root_rank!r}")
    return root_rank


def broadcast_global_variables(root_rank: int) -> Operation | None:
    if tf.executing_eagerly():
        raise _EagerError("eager mode has no global variables: use hvd.broadcast_variables")
    return gs.broadcast_variables(None, root_rank, name=names.op_name("Broadcast", None))


class BroadcastGlobalVariablesHook(StopTogetherHook):
    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Operation | None = None

    def begin(self) -> None:
        super().begin()
        if self.bcast_op is None or self.bcast_op.graph is not tf.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: BaseSession, coord: tf.train.Coordinator) -> None:
        if chief_trains(api.current().group, coord):
            session.run(self.bcast_op)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: BaseSession | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return gs.broadcast_object(obj, root_rank, group=group_of(process_set))


def broadcast_object_fn(
    root_rank: int = 0,
    session: BaseSession | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: BaseSession | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return gs.allgather_object(obj, group=group_of(process_set))
