"""The check that trained variables are the same on all workers."""

from __future__ import annotations

import functools
import time
from typing import Dict, Hashable, Iterable, NamedTuple, NoReturn, Sequence, Tuple

import numpy as np

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import BaseSession, Graph, Variable, tf
from graphsync.engine.request import IMMEDIATE, digest
from graphsync.ops import variables
from graphsync.ops.allgather import gather_from_active
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.identity import Op
from graphsync.ps import first_batches
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.util.errors import MismatchError

_KIND = "the check for drift"
_FIRST_STEP = 2  # Scripts for Horovod broadcast their variables after the first.
# A check follows each doubling of the steps, up to that step and until the checks have taken that
# long in all. From then on they take that share of the time.
_LAST_EARLY_STEP, _EARLY_SECS, _SHARE = 8, 0.25, 0.001
# Of a variable's largest value. Hosts with different numbers of threads round a norm differently.
_ROUNDING = 1e-5

# Each variable's name and checksum, under a key that is the same on all workers.
Checksums = Dict[Hashable, Tuple[str, str]]


class Difference(NamedTuple):
    name: str  # Of the variable.
    views: list[str]  # Each worker's checksum of it.


def allow_drift(var_list: Iterable[Variable]) -> None:
    """Says that these variables differ between the workers on purpose, so they are not compared.

    Example:
        weight = tf.Variable(0.0)
        gs.allow_drift([weight])
        local_step = tf.train.GradientDescentOptimizer(1.0).minimize(weight * gs.rank())
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(local_step)
            assert sess.run(weight) == -gs.rank()
    """
    for variable in variables.listed(var_list):
        provenance.allow_drift(variable)


def is_compared(variable: Variable) -> bool:
    return compat.is_variable(variable) and not (
        provenance.may_drift(variable) or variables.is_on_ps(variable)
    )


def assert_in_sync(
    sess: BaseSession, var_list: Iterable[Variable] | None = None, *, group: Group | None = None
) -> None:
    """Raises MismatchError on every worker, naming the variables whose values differ.

    By default it compares the trainable variables. It adds no ops, and sends only checksums.
    Eager variables need no `sess`.

    Example:
        weight = tf.Variable(tf.random_normal([3]))
        with gs.Session() as sess:
            gs.initialize(sess)
            gs.assert_in_sync(sess, [weight])
    """
    group = api.group_of(group)
    if var_list is None:
        if sess is None:
            raise ValueError("pass a Session, or the eager variables as var_list")
        trainable = compat.raw_session(sess).graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
        var_list = filter(is_compared, variables.listed(trainable))
    chosen = [v for v in variables.listed(var_list) if not variables.is_on_ps(v)]
    found = differing(_tables(group, checksums(sess, chosen), IMMEDIATE), "no such variable")
    if found:
        first, views = next(iter(found.values()))
        raise MismatchError(
            f"variables differ between workers: {', '.join(name for name, _ in found.values())}\n"
            f"  {first}\n{group.engine.members.sides(views, '    ')}\n"
            "Call graphsync.initialize() first, and update them only with reduced gradients."
        )


def checksums(sess: BaseSession | None, chosen: Sequence[Variable]) -> Checksums:
    names = list(map(variables.name_of, chosen))
    are_eager = not any(map(compat.is_graph_value, chosen))  # Their names need not be unique.
    keys = range(len(names)) if are_eager else variables.steady_names(names)
    return dict(zip(keys, zip(names, variables.checksums(sess, chosen))))


def differing(tables: Sequence[Checksums], absent: str | None = None) -> dict[Hashable, Difference]:
    """The variables whose checksums are not the same in all workers' tables.

    `absent` stands for the checksum that a worker lacks. Without it, such a variable is left out.
    """
    names = {key: name for table in reversed(tables) for key, (name, _) in table.items()}
    found = {}
    for key, name in names.items():
        if absent is None and not all(key in table for table in tables):
            continue
        views = [table[key][1] if key in table else str(absent) for table in tables]
        if len(set(views)) > 1:
            found[key] = Difference(name, views)
    return found


def _tables(
    group: Group, own: Checksums, key: Hashable, updates: int = 0, batches: int | None = None
) -> list[Checksums]:
    """All workers' tables of checksums, unless a digest shows that they are equal.

    If the workers have applied different numbers of `updates`, their next reduction will say why.
    """
    summary = digest([(name, checksum) for name, (_, checksum) in own.items()])
    said = gather_from_active(group, (summary, updates, batches), _KIND, key)
    summaries, counts, everyones_batches = zip(*said)
    first_batches.refuse_equal(group, everyones_batches)
    if len(set(summaries)) == 1 or len(set(counts)) > 1:
        return []
    return gather_from_active(group, own, _KIND, key)


class Schedule:
    """When to check: at steps 2, 4, 8 and on while it is cheap, then in a share of the time."""

    def __init__(self, now: float) -> None:
        self.next_step, self._step, self._time, self._spent = _FIRST_STEP, 0, now, 0.0

    def note_check(self, step: int, began: float, ended: float) -> None:
        step_secs = max(began - self._time, 1e-9) / max(1, step - self._step)
        self._step, self._time, self._spent = step, ended, self._spent + ended - began
        self.next_step = step + 1 + int((ended - began) / _SHARE / step_secs)
        if step < _LAST_EARLY_STEP or self._spent < _EARLY_SECS:
            self.next_step = min(self.next_step, max(2 * step, _FIRST_STEP))


class Watch:
    """Compares the variables that one reduction trains.

    The chief asks for a check in its next request for that reduction, so all workers learn of it at
    the same step, and the steps between two checks pay nothing.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.variables: dict[int, Variable] = {}  # By their ids.
        self._schedule, self._is_chief = Schedule(time.monotonic()), op.group.is_chief
        self._joins = op.group.job_wide.joins
        op.is_watched, self.has_checked = True, False

    def ask(self) -> None:
        self.op.record.asks_for_check = self._is_chief

    def poll(self) -> bool:
        """Whether a check is due, after a run.

        The chief also asks for the next, when it is time.
        """
        if self._is_chief and self.op.record.posts + 1 >= self._schedule.next_step:
            if not self.op.is_check_due:
                self._schedule.next_step = 2 * self.op.record.posts + _FIRST_STEP + 1
                self.ask()
        return self.op.is_check_due

    @property
    def has_seen_a_join(self) -> bool:
        """Whether the workers have joined since the last check, and so some have missed updates."""
        return self._joins != self.op.group.job_wide.joins

    def check(self, sess: BaseSession, abstains: bool = False) -> None:
        """Compares the variables.

        All workers call it together, and one that `abstains` has none.
        """
        op, began, chosen = self.op, time.monotonic(), list(self.variables.values())
        op.is_check_due, self.has_checked, self._joins = False, True, op.group.job_wide.joins
        _compare(
            op.group,
            sess,
            [] if abstains else chosen,
            (_KIND, op.record.place),
            op.record.updates[0],
        )
        self._schedule.note_check(op.record.posts, began, time.monotonic())
        self.poll()


class _EagerWatch:
    """Compares eager variables. The workers count their updates, and agree on the next check."""

    def __init__(self, joins: int) -> None:
        self.joins, self._steps, self._schedule = joins, -1, Schedule(time.monotonic())

    def before_update(self, group: Group, chosen: Sequence[Variable]) -> None:
        self._steps += 1
        if self._steps >= self._schedule.next_step:
            began = time.monotonic()
            _compare(group, None, chosen, IMMEDIATE)
            self._schedule.note_check(self._steps, began, time.monotonic())
            wishes = gather_from_active(group, self._schedule.next_step, _KIND, IMMEDIATE)
            self._schedule.next_step = wishes[0]


def watch(
    group: Group,
    reductions: Sequence[provenance.Reduction],
    trained: Sequence[Variable],
    graph: Graph | None = None,
) -> None:
    """Has variables checked for drift, which are updated from these reductions' results."""
    chosen = list(filter(is_compared, trained))
    if not chosen or group.size() == 1 or not (group.included() and group.job_wide.checks_drift):
        return
    if graph is None and tf.executing_eagerly():
        joins, state = group.job_wide.joins, vars(chosen[0])
        key = f"_graphsync_watch_{id(group)}"
        if key not in state or state[key].joins != joins:
            state[key] = _EagerWatch(joins)
        return state[key].before_update(group, chosen)
    watches = state_of(graph).watches
    for reduction in sorted(reductions, key=lambda each: each.by_hand is not None):
        if reduction.ops:
            # A script may have an allreduce for each variable, and one check serves for all.
            key = reduction.ops[0] if reduction.by_hand is None else reduction.group
            if key not in watches:
                watches[key] = Watch(reduction.ops[0])
            watches[key].variables.update((id(variable), variable) for variable in chosen)
            if compat.is_eager_outside():
                _poll_after_function_calls()
            return


@functools.lru_cache(maxsize=None)
def _poll_after_function_calls() -> None:
    def poll(graph: Graph) -> None:
        state = getattr(graph, "_graphsync", None)
        if state is not None and not tf.executing_eagerly():
            state_of().watches.update(state.watches)  # It is now a part of that function.
        elif state is not None:
            for each in state.watches.values():
                if each.poll():
                    each.check(None)

    compat.after_function_calls(poll)


def _compare(
    group: Group,
    sess: BaseSession | None,
    trained: Sequence[Variable],
    key: Hashable,
    updates: int = 0,
) -> None:
    chosen = list(filter(is_compared, trained))
    try:
        own = checksums(sess, chosen)
    except tf.errors.FailedPreconditionError:  # One is not initialised.
        own = {}
    by_key = dict(zip(own, chosen))
    batches = None if sess is None else state_of(sess.graph).first_batches
    for each, (name, views) in differing(_tables(group, own, key, updates, batches)).items():
        is_alike = len({view.partition(", checksum")[0] for view in views}) == 1
        if not (is_alike and _even_out(group, sess, by_key[each], key)):
            stop_job(group, name)


def stop_job(group: Group, name: str) -> NoReturn:
    """Fails the whole job for a variable that differs, as a script might catch a mere error."""
    error = MismatchError(
        f"the workers train on different weights: {name} differs. Call graphsync.initialize(sess) "
        "in place of the initializer, or give graphsync.InitBarrierHook() to the Estimator or "
        "MonitoredTrainingSession; in eager code or with Horovod's names, broadcast the variables. "
        "After that, restore or change them on all workers alike. If they are meant to differ, "
        "call graphsync.allow_drift(variables)."
    )
    group.fail_job(error)
    raise group.to_raise(error)


def _even_out(group: Group, sess: BaseSession | None, variable: Variable, key: Hashable) -> bool:
    """Gives all workers one value, if theirs differ by rounding alone. Returns whether it has."""
    if not variables.dtype_of(variable).is_floating:
        return False
    values = variables.read(sess, [variable])
    highest, lowest = (
        lower.now(Allreduce(group, op, None, _KIND), values, key=key)[0] for op in ("max", "min")
    )
    if not (highest - lowest).max() <= _ROUNDING * np.abs(highest).max():
        return False
    variables.write(sess, [variable], [highest])
    return True
