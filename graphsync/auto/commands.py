"""What the chief tells the executors, and how all get back in step after a failure."""

from __future__ import annotations

import pickle
from typing import NamedTuple, Sequence, Union

import numpy as np

from graphsync.auto.kept import Turn
from graphsync.auto.loading import Portable
from graphsync.auto.settings import Settings
from graphsync.auto.shares import Order, Spec
from graphsync.engine.request import END_OF_TRAINING
from graphsync.ops.allgather import gather_objects
from graphsync.ops.alltoall import Alltoall
from graphsync.ops.barrier import Barrier
from graphsync.ops.broadcast import Broadcast, blank
from graphsync.ops.lowering import lower
from graphsync.runtime.group import Group
from graphsync.transport.base import NOTHING

_NAME = "--auto"


class Open(NamedTuple):
    session: int
    settings: Settings  # Of the script's process.


class Close(NamedTuple):
    session: int


class Load(NamedTuple):
    session: int
    plans: Portable


class Assign(NamedTuple):
    """Sets variables, whose values follow in a broadcast."""

    session: int
    variables: Sequence[str]
    layout: Sequence[tuple[np.dtype, tuple[int, ...]]]


class AddShares(NamedTuple):
    session: int
    specs: Sequence[Spec]


class UseShare(NamedTuple):
    """Reads or writes a share. All workers then give what they have read to a gather."""

    session: int
    order: Order


class Run(NamedTuple):
    session: int
    prefix: str
    values: Sequence[np.ndarray]
    turn: Turn


Command = Union[Open, Close, Load, Assign, AddShares, UseShare, Run]


class _Scatter(Alltoall):
    may_wait_for_ever = True


class _Failure(Barrier):
    """A barrier that fails whatever the others wait in. Its payload keeps them from warning."""

    may_wait_for_ever = True

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return np.ones(1, np.uint8)


def send(group: Group, commands: Sequence[Command]) -> None:
    """Sends each executor its command."""
    parts = [b"", *(pickle.dumps(command, 4) for command in commands)]
    data = np.frombuffer(b"".join(parts), np.uint8)
    scatter = _Scatter(group, _NAME)
    scatter.may_wait_for_ever = False
    lower.now(scatter, [data, np.array(list(map(len, parts)), np.int64)])


def send_to_all(group: Group, command: Command) -> None:
    send(group, [command] * (group.size() - 1))


def receive(group: Group) -> Command:
    data, _ = lower.now(_Scatter(group, _NAME), [NOTHING, np.zeros(group.size(), np.int64)])
    return pickle.loads(data.data)


def send_values(
    group: Group, session: int, names: Sequence[str], values: Sequence[np.ndarray]
) -> None:
    arrays = list(map(np.asarray, values))
    send_to_all(group, Assign(session, names, [(array.dtype, array.shape) for array in arrays]))
    lower.now(Broadcast(group, 0, _NAME), arrays)


def receive_values(group: Group, command: Assign) -> list[np.ndarray]:
    return lower.now(Broadcast(group, 0, _NAME), [blank(*each) for each in command.layout])


def gather_rows(group: Group, rows: np.ndarray | None) -> list[np.ndarray]:
    """Gives the chief each worker's rows. With none, it only tells the chief that all are done."""
    own = np.empty(0, np.uint8) if rows is None else rows
    counts = np.zeros(group.size(), np.int64)
    counts[0] = len(own)
    joined, received = lower.now(Alltoall(group, _NAME), [own, counts])
    return np.split(joined, np.cumsum(received)[:-1])


def recover(group: Group, failure: tuple[int, str] | None) -> list[tuple[int, str] | None]:
    """Gets all workers in step after a failure. Returns each one's own code and message, if any."""
    lower.now(_Failure(group, None, "a step that has failed"), key=END_OF_TRAINING)
    return gather_objects(group, failure, "a step that has failed")
