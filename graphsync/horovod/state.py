"""Broadcasting variables and objects."""

from __future__ import annotations

from typing import Any, Iterable

import cloudpickle

import graphsync as gs
from graphsync.horovod import names
from graphsync.horovod.absent import refuse_process_set
from graphsync.runtime import api
from graphsync.session.hooks import chief_trains
from graphsync.util.tf_compat import Operation, Variable, tf


def broadcast_variables(
    variables: Iterable[Variable], root_rank: int, process_set: Any = None, inplace: bool = False
) -> Operation:
    refuse_process_set(process_set)
    return gs.broadcast_variables(variables, root_rank, name=names.op_name("Broadcast", None))


def broadcast_global_variables(root_rank: int) -> Operation:
    return gs.broadcast_variables(None, root_rank, name=names.op_name("Broadcast", None))


class BroadcastGlobalVariablesHook(tf.train.SessionRunHook):
    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Operation = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        if chief_trains(api.current().group, coord):
            session.run(self.bcast_op)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: Any = None,
) -> Any:
    refuse_process_set(process_set)
    is_root = gs.rank() == root_rank
    data = gs.broadcast_object(is_root and cloudpickle.dumps(obj), root_rank)
    return obj if is_root else cloudpickle.loads(data)


def allgather_object(
    obj: Any, session: Any = None, name: str | None = None, process_set: Any = None
) -> list[Any]:
    refuse_process_set(process_set)
    return list(map(cloudpickle.loads, gs.allgather_object(cloudpickle.dumps(obj))))
