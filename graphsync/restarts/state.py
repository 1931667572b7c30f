"""State and elastic: what a script with a plain Session, or with Keras, carries over a restart."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any, Callable, Iterator, NoReturn, TypeVar

from graphsync import compat
from graphsync.compat import BaseSession, Variable, tf
from graphsync.ops import variables
from graphsync.ops.broadcast import send_object
from graphsync.process.signals import StopSignals
from graphsync.restarts import commits, values
from graphsync.runtime import api
from graphsync.session import saving
from graphsync.util.base_errors import SetupError

Result = TypeVar("Result")


class Resumable:
    """What `elastic` takes: ours, or one of the stand-in's."""

    _commits: commits.Commits | None = None  # If they are kept.
    _has_started = False

    def _prepare(self) -> None:
        """Makes the state readable on the chief. All workers call it together."""

    def _read(self) -> Iterator[Any]:
        """The records of a commit, on the chief."""
        raise NotImplementedError

    def _start(self, records: Iterator[Any] | None) -> None:
        """Gives all workers the commit, or if there is none, the chief's state."""
        raise NotImplementedError

    def _commit(self, is_wanted: Callable[[commits.Agreement], bool]) -> None:
        if self._commits is not None:
            agreed = self._commits.agree()
            if agreed.are_all_here and (agreed.is_ending or is_wanted(agreed)):
                self._prepare()
                self._commits.commit(self._read)
                self._commits.exit_if_resized()
                if agreed.is_ending:
                    api.current().exit_stopped()


def elastic(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that trains, and takes a `State` as its first argument.

    It starts on all workers with the chief's state, or after a restart with the last commit. A
    signal such as SIGTERM ends the process at the next `commit`, so no step is lost.

    Example:
        @gs.elastic
        def train(state):
            while state.epoch < 3:
                state.epoch += 1
                state.commit()

        train(gs.State(epoch=0))
    """

    @functools.wraps(function)
    def run(state: Resumable, *args: Any, **kwargs: Any) -> Result:
        if not isinstance(state, Resumable):
            raise TypeError(f"the first argument of {function.__name__} must be a State: {state!r}")
        job, is_first = api.current(), not state._has_started
        state._has_started = True
        if is_first and commits.are_kept(job):
            state._commits = commits.Commits(job)
            with state._commits.newest() as records:
                state._start(records)
            state._prepare()
            state._commits.commit(state._read, is_new=False)
        else:
            state._start(None)
        signals = StopSignals(job.request_stop)
        if state._commits is not None:
            signals.install()
        try:
            return function(state, *args, **kwargs)
        finally:
            signals.remove()

    return run


def from_chief(records: Iterator[Any]) -> Iterator[Any]:
    """Gives all workers the chief's next record, whenever they all ask for one."""
    group = api.current().group
    while True:
        data = pickle.dumps(next(records), pickle.HIGHEST_PROTOCOL) if group.is_chief else None
        yield pickle.loads(send_object(group, data, 0, commits.KIND))


class State(Resumable):
    """What a job carries over a restart. Each value becomes an attribute.

    A Session stands for its graph's global variables and mutable tables, and a Keras model for its
    weights and its optimizer's. Variables, lists of them, and whatever has `variables` are restored
    in place. Any other value is pickled. All workers get the chief's.

    Example:
        weight = tf.Variable(float(gs.rank()))
        grow = weight.assign_add(1.0)

        @gs.elastic
        def train(state):
            while state.step < 5:
                state.sess.run(grow)
                state.step += 1
                state.commit(only_if_due=True)

        with gs.Session() as sess:
            gs.initialize(sess)
            train(gs.State(sess=sess, step=0))
            assert sess.run(weight) == 5
    """

    def __init__(self, **values: Any) -> None:
        for name in values:
            if name.startswith("_") or hasattr(State, name):
                raise ValueError(f"{name} is a name of State's own: call that value something else")
        vars(self).update(values)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this State has no {name}: give it one, as in State({name}=0)")

    def commit(self, only_if_due: bool = False) -> None:
        """Makes the present state the one to resume from. All workers call it, between two steps.

        Args:
            only_if_due: Commit just often enough to take 1% of the time, and when the job is about
                to stop or to change its size. That is cheap enough for every step.
        """
        if not self._has_started:
            raise SetupError(
                "this State has not been restored, so a restart would train from the beginning. "
                "Commit inside a function that has @graphsync.elastic, and pass it the State."
            )
        if self._commits is None:
            return
        if any(map(saving.passes_pending, self._sessions())):
            if only_if_due:
                return
            raise SetupError(
                "this commit would lose the passes that accumulate= has added up and not yet "
                "applied. Commit right after an update, or pass only_if_due=True."
            )
        self._commit(lambda agreed: not only_if_due or agreed.is_due)

    def _items(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in sorted(vars(self).items()) if name[0] != "_"]

    def _sessions(self) -> list[BaseSession]:
        """Its Sessions. If it has no variables at all, the default one has the weights."""
        given = [value for _, value in self._items()]
        found = [value for value in given if _is_session(value)]
        if not found and not any(map(_variables_of, given)):
            found = [tf.get_default_session()] if tf.get_default_session() else []
        return list(map(compat.raw_session, found))

    def _session_values(self) -> list[values.SessionValues]:
        return [values.SessionValues(api.current().group, sess) for sess in self._sessions()]

    def _prepare(self) -> None:
        for each in self._session_values():
            each.prepare()

    def _read(self) -> Iterator[Any]:
        yield from self._read_own()
        for each in self._session_values():
            yield from each.read()

    def _read_own(self) -> Iterator[Any]:
        held = {name: _variables_of(value) for name, value in self._items()}
        plain = {n: v for n, v in self._items() if held[n] is None and not _is_session(v)}
        yield plain, [name for name in held if held[name] is not None]
        for name, var_list in held.items():
            if var_list is not None:
                yield from values.read(self._session_for(getattr(self, name)), var_list)

    def _session_for(self, value: object) -> BaseSession | None:
        if _is_model(value):
            return compat.session_of_keras()
        return next(iter(self._sessions()), None)

    def _start(self, records: Iterator[Any] | None) -> None:
        self._check()
        shared = from_chief(self._read_own() if records is None else records)
        plain, holders = next(shared)
        vars(self).update(plain)
        for name in holders:
            value, names = getattr(self, name), next(shared)
            if _is_model(value):
                values.build_slots(value, getattr(value, "optimizer", None), len(names))
            elif len(names) > len(_variables_of(value) or ()):
                self._build_optimizer(value)
            values.write(self._session_for(value), _variables_of(value) or [], names, shared)
        for each in self._session_values():
            if records is not None and api.current().group.is_chief:
                each.write(records)
            each.copy_from_chief()

    def _build_optimizer(self, optimizer: Any) -> None:
        models = [value for _, value in self._items() if _is_model(value)]
        if len(models) == 1 and hasattr(optimizer, "apply_gradients"):
            compat.build_model_slots(models[0], optimizer)

    def _check(self) -> None:
        sessions = self._sessions()
        for sess in sessions:
            everything = sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            missing = variables.uninitialized(sess, everything)
            if missing:
                raise SetupError(
                    f"{variables.name_of(missing[0])} has no value yet, and initialising it later "
                    "would undo a restore. Call graphsync.initialize(sess) before the function "
                    "that has @graphsync.elastic."
                )
        for name, value in self._items():
            if _variables_of(value) is None and not _is_session(value):
                _check_plain(name, value)
        holds_any = sessions or any(_variables_of(value) for _, value in self._items())
        if not holds_any and not tf.executing_eagerly() and tf.global_variables():
            raise SetupError(
                "this State has no variables, so a restart would resume with fresh weights. Give "
                "it the Session or the model too: State(sess=sess, ...)."
            )


def _check_plain(name: str, value: object) -> None:
    """Raises unless the value can be pickled. A variable in it would come back as a mere copy."""

    class Checker(pickle.Pickler):
        def persistent_id(self, part: object) -> None:
            if compat.is_variable(compat.unwrapped(part)) or _is_model(part) or _is_session(part):
                raise TypeError(f"it holds {part!r}, which State has to be given by itself")

    try:
        Checker(io.BytesIO()).dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"the value {name} of this State cannot be committed: {error}") from None


def _is_session(value: Any) -> bool:
    return isinstance(compat.raw_session(value), BaseSession)


def _is_model(value: object) -> bool:
    return hasattr(type(value), "train_on_batch")


def _variables_of(value: Any) -> list[Variable] | None:
    """The variables that a value stands for, or None if it is to be pickled."""
    if _is_model(value):
        return values.of_keras(value, getattr(value, "optimizer", None))
    if hasattr(value, "apply_gradients"):
        return variables.listed(compat.state_of_optimizer(value))
    if isinstance(value, tf.Module) or hasattr(value, "add_weight"):
        value = list(value.variables)
    items = list(value.values()) if isinstance(value, dict) else value
    items = items if isinstance(items, (list, tuple)) else [items]
    are_variables = items and all(compat.is_variable(compat.unwrapped(item)) for item in items)
    return variables.listed(items) if are_variables else None
