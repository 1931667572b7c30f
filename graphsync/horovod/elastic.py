"""Stands in for `horovod.tensorflow.elastic`.

Horovod keeps its processes, and has them call the function again. Here the whole script starts
again. So what `save` has put aside is committed, and is put back for `restore` to find.
"""

from __future__ import annotations

import copy
import io
import pickle
from typing import Any, Callable, Iterable, Iterator, Sequence

import graphsync as gs
from graphsync import compat
from graphsync.compat import BaseSession, Variable, tf
from graphsync.ops import variables
from graphsync.restarts import values
from graphsync.restarts.state import Resumable, elastic, from_chief


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    return elastic(func)


class State(Resumable):
    """A subclass gives `save`, `restore` and `sync`, and keeps what it saves in its attributes."""

    _NOT_COMMITTED = "_commits _has_started _reset_callbacks _saved_state _saved_values".split()

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """They are called after a restart, when the commit has been restored."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        self.save()
        self._is_saved = True
        try:
            self._commit(lambda agreed: True)
        finally:
            self._is_saved = False

    def check_host_updates(self) -> None:
        """It commits only if the job is about to stop or to change its size."""
        self._commit(lambda agreed: False)

    def commit_if_due(self) -> None:
        self._commit(lambda agreed: agreed.is_due)

    def save(self) -> None:
        raise NotImplementedError("a subclass of State must define save")

    def restore(self) -> None:
        raise NotImplementedError("a subclass of State must define restore")

    def sync(self) -> None:
        raise NotImplementedError("a subclass of State must define sync")

    def reset(self) -> None:
        pass

    _is_saved = False

    def _prepare(self) -> None:
        if not self._is_saved:
            self.save()

    def _read(self) -> Iterator[Any]:
        skipped = {*self._NOT_COMMITTED, "_is_saved", *getattr(self, "_saved_state", ())}
        pickles = {n: _pickled_data(v) for n, v in vars(self).items() if n not in skipped}
        yield {name: data for name, data in pickles.items() if data is not None}

    def _load(self, records: Iterator[Any]) -> None:
        for name, data in next(records).items():
            if gs.is_chief() or not hasattr(self, name):  # A worker's own may hold its rank.
                setattr(self, name, pickle.loads(data))

    def _start(self, records: Iterator[Any] | None) -> None:
        if records is not None:
            self._load(from_chief(records))
            self.restore()
            self.on_reset()
        self.sync()


class ObjectState(State):
    """Each keyword becomes an attribute."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = kwargs
        self._set_attrs()

    def save(self) -> None:
        self._saved_state = {name: getattr(self, name) for name in self._saved_state}

    def restore(self) -> None:
        self._set_attrs()

    def sync(self) -> None:
        ObjectState.save(self)  # What a reset callback has set stands.
        self._saved_state = self._bcast_object(self._saved_state)
        self._set_attrs()

    def _set_attrs(self) -> None:
        for name, value in self._saved_state.items():
            setattr(self, name, value)

    def _read(self) -> Iterator[Any]:
        yield from super()._read()
        yield self._saved_state

    def _load(self, records: Iterator[Any]) -> None:
        super()._load(records)
        self._saved_state = next(records)


class _VariablesState(ObjectState):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(gs.broadcast_object, gs.rank, **kwargs)
        self._saved_values: list[Any] = []

    def _variables(self) -> Sequence[Variable]:
        raise NotImplementedError

    def _session(self) -> BaseSession | None:
        raise NotImplementedError

    def _make_variables(self, count: int) -> None:
        """Makes the variables that are still missing, for a commit that has `count` of them."""

    def _write(self, records: Iterator[Any]) -> None:
        names = next(records)
        self._make_variables(len(names))
        values.write(self._session(), self._variables(), names, records)

    def save(self) -> None:
        super().save()
        self._saved_values = list(values.read(self._session(), self._variables()))

    def restore(self) -> None:
        super().restore()
        if self._saved_values:
            records = copy.deepcopy(self._saved_values)  # A variable may keep what it is fed.
            self._write(iter(records))

    def sync(self) -> None:
        super().sync()
        self._write(from_chief(values.read(self._session(), self._variables())))
        _VariablesState.save(self)

    def _read(self) -> Iterator[Any]:
        yield from super()._read()
        yield len(self._saved_values)
        yield from self._saved_values

    def _load(self, records: Iterator[Any]) -> None:
        super()._load(records)
        self._saved_values = [next(records) for _ in range(next(records))]


class TensorFlowState(_VariablesState):
    """By default, of the global variables in the default Session."""

    def __init__(
        self, variables: Any = None, session: BaseSession | None = None, **kwargs: Any
    ) -> None:
        self.variables = variables or tf.global_variables()
        self.session = session or tf.get_default_session()
        super().__init__(**kwargs)

    def _variables(self) -> Sequence[Variable]:
        return variables.listed(self.variables)

    def _session(self) -> BaseSession | None:
        return self.session


class TensorFlowKerasState(_VariablesState):
    """A state with a model's weights, and those of its optimizer."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not getattr(model, "built", True):
            raise ValueError("the model has no weights yet: call model.build(input_shape) first")
        self.model, self.backend = model, backend
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        super().__init__(**kwargs)

    def _variables(self) -> Sequence[Variable]:
        return values.of_keras(self.model, self.optimizer)

    def _session(self) -> BaseSession | None:
        return compat.session_of_keras()

    def _make_variables(self, count: int) -> None:
        values.build_slots(self.model, self.optimizer, count)


class _DataPickler(pickle.Pickler):
    def persistent_id(self, part: object) -> None:
        is_live = isinstance(part, (BaseSession, tf.Module)) or hasattr(type(part), "get_config")
        if is_live or compat.is_variable(compat.unwrapped(part)):
            raise TypeError("the script makes it anew")


def _pickled_data(value: object) -> bytes | None:
    """The pickle of a value, or None if it holds a model, a variable, a function or the like."""
    out = io.BytesIO()
    if callable(value):
        return None
    try:
        _DataPickler(out, pickle.HIGHEST_PROTOCOL).dump(value)
    except (TypeError, AttributeError, pickle.PicklingError):
        return None
    return out.getvalue()
