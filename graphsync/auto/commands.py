"""What the chief tells the executors, and how all get back in step after a failure."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple, Sequence

import numpy as np

from graphsync.auto.kept import Turn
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
    settings: Any  # The `Settings` of the script's process.


class Close(NamedTuple):
    session: int


class Load(NamedTuple):
    session: int
    plans: Any  # A `Portable`.


class Assign(NamedTuple):
    """Their values follow, in a broadcast."""

    session: int
    variables: Sequence[str]
    layout: Sequence[tuple[Any, tuple[int, ...]]]


class AddShares(NamedTuple):
    session: int
    specs: Sequence[Any]  # Each is a `Spec`.


class UseShare(NamedTuple):
    """All workers then give what they have read, if anything, to a gather."""

    session: int
    order: Any  # An `Order`.


class Run(NamedTuple):
    session: int
    prefix: str
    values: Sequence[np.ndarray]
    turn: Turn


class _Scatter(Alltoall):
    may_wait_for_ever = True


class _Failure(Barrier):
    """It fails whatever the other workers are waiting in. Its payload keeps them from warning."""

    may_wait_for_ever = True

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return np.ones(1, np.uint8)


def send(group: Group, commands: Sequence[Any]) -> None:
    """Sends each executor its command."""
    parts = [b"", *(pickle.dumps(command, 4) for command in commands)]
    data = np.frombuffer(b"".join(parts), np.uint8)
    scatter = _Scatter(group, _NAME)
    scatter.may_wait_for_ever = False
    lower.now(scatter, [data, np.array(list(map(len, parts)), np.int64)])


def send_to_all(group: Group, command: Any) -> None:
    send(group, [command] * (group.size() - 1))


def receive(group: Group) -> Any:
    data, _ = lower.now(_Scatter(group, _NAME), [NOTHING, np.zeros(group.size(), np.int64)])
    return pickle.loads(data.data)


def send_values(group: Group, session: int, names: Sequence[str], values: Sequence[Any]) -> None:
    arrays = list(map(np.asarray, values))
    send_to_all(group, Assign(session, names, [(array.dtype, array.shape) for array in arrays]))
    lower.now(Broadcast(group, 0, _NAME), arrays)


def receive_values(group: Group, command: Assign) -> list[np.ndarray]:
    return lower.now(Broadcast(group, 0, _NAME), [blank(*each) for each in command.layout])


def gather_rows(group: Group, rows: np.ndarray | None) -> list[np.ndarray]:
    """Each worker's, on the chief. With no `rows` it only tells the chief that all are done."""
    own = np.empty(0, np.uint8) if rows is None else rows
    counts = np.zeros(group.size(), np.int64)
    counts[0] = len(own)
    joined, received = lower.now(Alltoall(group, _NAME), [own, counts])
    return np.split(joined, np.cumsum(received)[:-1])


def recover(group: Group, failure: tuple[int, str] | None) -> list[Any]:
    """Every worker calls it when it has failed, or been failed. Returns each one's own failure."""
    lower.now(_Failure(group, None, "a step that has failed"), key=END_OF_TRAINING)
    return gather_objects(group, failure, "a step that has failed")
