"""Turns the variables of a Session, a model or a list into a commit's records, and back."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, Variable, tf
from graphsync.ops import variables
from graphsync.ops.broadcast import send_object
from graphsync.ops.lowering import runs
from graphsync.restarts.iterators import Iterators, Positions
from graphsync.runtime.group import Group
from graphsync.session import initialize, saveables
from graphsync.training import slots
from graphsync.util.base_errors import SetupError

_ADVICE = (
    "A script must make the same variables at every launch, for any number of workers. To start "
    "from a checkpoint instead, run the job anew."
)


def read(sess: BaseSession | None, var_list: Sequence[Variable]) -> Iterator[Any]:
    yield list(map(variables.name_of, var_list))
    for batch in variables.batches(var_list):
        yield variables.read(sess, batch)


def write(
    sess: BaseSession | None,
    var_list: Sequence[Variable],
    names: Sequence[str],
    records: Iterator[Any],
) -> None:
    """Sets variables from records by their order, as eager ones have no names of their own.

    `names` has been read.
    """
    if len(names) != len(var_list):
        own = list(map(variables.name_of, var_list))
        differing = ", ".join(sorted({*names} ^ {*own})[:5])
        raise SetupError(
            f"the commit has {len(names)} variables, and this launch has made {len(own)} "
            f"({differing}). {_ADVICE}"
        )
    done = 0
    while done < len(names):
        values = next(records)
        batch = var_list[done : done + len(values)]
        for variable, value in zip(batch, values):
            if not tf.TensorShape(variable.shape).is_compatible_with(np.shape(value)):
                raise SetupError(
                    f"{variables.name_of(variable)} has the shape {np.shape(value)} in the commit, "
                    f"and is now {variables.describe(variable)}. {_ADVICE}"
                )
        variables.write(sess, batch, values)
        done += len(values)


class SessionValues:
    """What a Saver keeps by default. Of iterators it keeps only how far they have been read."""

    def __init__(self, group: Group, sess: BaseSession) -> None:
        self._group, self._sess = group, compat.raw_session(sess)
        self._positions: Positions | None = None  # From a commit.

    @property
    def _iterators(self) -> Iterators:
        return runs.observer(Iterators, self._group, self._sess.graph)

    def _variables(self) -> list[Variable]:
        found = self._sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        return sorted(found, key=variables.name_of)  # A loop over a set may have made them.

    def _saveables(self) -> list[Any]:
        found = saveables.listed(self._sess.graph)
        return sorted((s for s in found if not saveables.is_iterator(s)), key=lambda s: s.name)

    def prepare(self) -> None:
        """Makes the values readable on the chief. All workers call it together."""
        runs.observer(Iterators, self._group, self._sess.graph)  # From now on it counts.
        sharded = slots.of(self._sess.graph)
        if sharded is not None:
            sharded.gather(self._sess, keeps=self._group.is_chief)

    def read(self) -> Iterator[Any]:
        yield from read(self._sess, self._variables())
        for saveable in self._saveables():
            yield saveables.read(self._sess, saveable)
        yield self._iterators.positions()

    def write(self, records: Iterator[Any]) -> None:
        """Sets the chief's variables and saveable objects from a commit's records."""
        write(self._sess, self._variables(), next(records), records)
        for saveable in self._saveables():
            saveables.write(self._sess, saveable, next(records))
        self._positions = next(records)

    def copy_from_chief(self) -> None:
        initialize.copy_from_chief(self._group, self._sess)
        positions = send_object(self._group, self._positions)
        if positions is not None:
            self._iterators.resume(positions)


def of_keras(model: Any, optimizer: Any) -> list[Variable]:
    own = [] if optimizer is None else compat.state_of_optimizer(optimizer)
    return variables.listed([*model.weights, *own])


def build_slots(model: Any, optimizer: Any, count: int) -> None:
    """Makes the slots before the first step would, if a commit with `count` variables has them."""
    if optimizer is not None and len(of_keras(model, optimizer)) < count:
        compat.build_model_slots(model, optimizer)
