"""Makes one run of a kind of step whose input has been taken: split, compared, or whole."""

from __future__ import annotations

import enum
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import differences, trial
from graphsync.auto.comparison import Comparison, Postponed
from graphsync.auto.journal import Journal
from graphsync.auto.kinds import Planned, StepKind, copy_of_whole
from graphsync.auto.records import Refusal
from graphsync.auto.replicas import Failure
from graphsync.auto.sessions import FetchSet, SessionState
from graphsync.auto.streams import LostStream
from graphsync.auto.trial import Outcome
from graphsync.compat import tf
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.lowering import calls
from graphsync.partition.lowering.lowered import Lowered
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import Out, Unsplittable
from graphsync.partition.step.step import Step
from graphsync.util import errors


class Way(enum.Enum):
    WHOLE = "the chief has run it alone"
    SET_UP = "split, and a plan was made, compared or loaded for it"
    SPLIT = "split, in the time that it will usually take"


class OutOfMemory(Exception):
    """The whole step has failed for lack of memory, and the variables are as before."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.journal = journal  # Of what has been drawn and called so far.


class Wishes(NamedTuple):
    """What the policy, or the command line, allows and wants of one run."""

    may_set_up: Callable[[], bool]  # Whether there is time for a new plan or a comparison.
    may_search: Callable[[], bool] = lambda: True  # And then, for the op behind a difference.
    is_sharded: bool = False
    always_compares: bool = False


class Run:
    """One run of a step that fits, and that the chief would like to split."""

    def __init__(
        self,
        state: SessionState,
        fetch_set: FetchSet,
        kind: StepKind,
        step: Step,
        inputs: Inputs,
        wishes: Wishes,
    ) -> None:
        self.way = Way.WHOLE
        self.planned: Planned | None = None
        self._state, self._fetch_set, self._kind, self._step = state, fetch_set, kind, step
        self._inputs, self._wishes = inputs, wishes
        self._replicas = state.current_replicas()
        self._journal = state.callbacks.journal = Journal()
        self._given: Mapping[Symbol, int] = {}

    def results(self) -> list[Any]:
        """The values of the step's fetches. An error is the one that the script's graph raises."""
        try:
            planned = self.planned = self._plan()
        except Exception as error:
            self._kind.give_up(error)
            return self._whole()
        try:
            if planned is None:
                return self._whole()
            if planned.lowered is None or self._wishes.always_compares:
                return self._compared(planned)
            return self._split(planned)
        finally:
            self._state.callbacks.journal = Journal()  # It may hold large masks.

    def _plan(self) -> Planned | None:
        kind, size = self._kind, self._replicas.workers.size
        found = kind.find_plan(self._inputs)
        if found is None and kind.may_plan(self._step, self._inputs) and self._wishes.may_set_up():
            kind.make_plan(self._step, self._inputs, size)
            found = kind.find_plan(self._inputs)
        if found is None:
            return None
        planned, self._given = found
        if planned.plan.rows(self._given) < planned.least_rows:
            kind.record.reason = "its batch has too few rows for the workers"
            return None
        if self._wishes.is_sharded and planned.shardable_elements:
            planned.sharded = planned.sharded or Planned(planned.plan.sharded(), size)
            return planned.sharded
        return planned

    # Whole.

    def _whole(self, more: Sequence[Out] = (), copy: Lowered | None = None) -> list[Any]:
        """Runs the script's own graph, unless there is a `copy` or a journal to replay."""
        state, inputs = self._state, self._inputs
        state.catch_up(self._fetch_set)
        if copy is None and any(self._journal.kept.values()):
            copy = copy_of_whole(self._kind, self._replicas, more)
        try:
            if copy is None:
                return self._kind.run_whole(self._step, inputs, [tensor.name for tensor in more])
            self._journal.rewind()
            return compat.with_errors_of(state.sess, self._replicas.run_alone, copy, inputs)
        finally:
            state.note_whole(self._fetch_set)

    # Split.

    def _split(self, planned: Planned) -> list[Any]:
        replicas, lowered, streams = self._replicas, planned.lowered, self._state.streams
        assert lowered is not None
        size, way = replicas.workers.size, Way.SPLIT if replicas.has(lowered) else Way.SET_UP
        early = replicas.store.copies_of([variable.name for variable in planned.written_early])
        try:
            values = self._state.feeds_for(
                lowered, self._inputs, self._given, size, planned.trusted
            )
            results = replicas.run(lowered, values)
        except LostStream:
            streams.take_back()
            results = self._whole()
            self._kind.draw_on_chief()
            return results
        except Failure as failure:
            if self._journal.is_committed or failure.is_on_chief:
                compat.with_errors_of(self._state.sess, failure.raise_error)
            streams.take_back()
            replicas.store.restore(early)
            return self._after(failure, planned)
        self.way = way
        return results

    def _after(self, failure: Failure, planned: Planned) -> list[Any]:
        """Makes the run in another way, after a failure that has changed nothing."""
        if failure.is_new_branch:
            return self._compared(planned)
        results = self._whole()  # If the script is at fault, this raises TensorFlow's own error.
        self._refuse_for(failure)
        return results

    def _refuse_for(self, error: Exception) -> None:
        line = next(filter(None, str(error).splitlines()), "")[:200]
        self._kind.refuse(Refusal.FAILS, f"it has failed when split, and not when whole: {line}")

    # Compared.

    def _compared(self, planned: Planned) -> list[Any]:
        kind, replicas, state = self._kind, self._replicas, self._state
        if planned.lowered is not None and not self._wishes.may_set_up():
            return self._whole()
        try:
            literal = kind.literal()
            comparison = Comparison(planned.plan, self._given, literal, self._precision())
            state.catch_up(self._fetch_set)
            before = self._copy_variables(literal)
            more = comparison.twins(comparison.boundary)
            copy = copy_of_whole(kind, replicas, more) if _needs_a_copy(literal) else None
        except Exception as error:
            results = self._whole()
            if isinstance(error, tf.errors.FailedPreconditionError):
                error = Unsplittable("it has a variable that is not initialized")
            kind.give_up(error)
            return results
        written = sorted({v.name for node in literal.order for v in literal.written_by(node)})
        try:
            fetched = self._whole(more, copy)
        except tf.errors.ResourceExhaustedError as error:
            replicas.store.restore({name: before[name] for name in written})
            raise OutOfMemory(self._journal) from error
        results = fetched[: len(self._step.fetches)]
        outcome = Outcome(fetched, replicas.store.copies_of(written))
        try:
            with trial.opened(state, literal.variables, self._inputs, before, written) as opened:
                finding = comparison.find(opened, outcome, before, self._wishes.may_search)
            kind.record.compared_runs += 1
            if finding is None:
                planned.trusted |= self._journal.branches
                planned.lowered = planned.lowered or planned.plan.lower(trusted=planned.trusted)
                self.way = Way.SET_UP
            else:
                op = finding.op
                reason = f"{op.name} ({op.type}) differs when it is split, {finding.how}"
                kind.refuse(Refusal.DIFFERS, reason, op)
        except errors.Error:
            raise
        except Postponed:
            pass
        except LostStream:
            kind.draw_on_chief()
        except (Failure, tf.errors.OpError) as error:
            self._refuse_for(error)
        except Exception as error:
            kind.give_up(error)
        return results

    def _precision(self) -> float:
        rewrites = self._state.config.graph_options.rewrite_options
        is_coarse = self._state.has_gpus or rewrites.auto_mixed_precision == rewrites.ON
        return differences.COARSE if is_coarse else differences.EXACT

    def _copy_variables(self, literal: Step) -> dict[str, np.ndarray]:
        replicas, names = self._replicas, [variable.name for variable in literal.variables]
        replicas.prepare(literal.variables)
        if self._state.has_gpus:
            replicas.store.find_devices(names)
        return replicas.store.copies_of(names)


def find_kernels(
    state: SessionState, kind: StepKind, step: Step, feeds: Inputs, is_taken: bool = False
) -> list[Any]:
    """Runs the step whole, and learns which kernels draw the seeded numbers in its functions.

    It has to be a plain run. A function that is not inlined has other kernels in a callable.
    If its input `is_taken`, that is among the feeds.
    """
    options, metadata = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata()
    targets = list(kind.request.targets)
    if is_taken:
        targets = [op for op in targets if op.name not in step.input_targets]
    state.is_finding_kernels = True
    try:
        results, _ = state.sess.run([list(kind.request.fetches), targets], feeds, options, metadata)
    finally:
        state.is_finding_kernels = False
    try:
        state.streams.find_kernels(step, metadata.partition_graphs)
    except Unsplittable as error:
        kind.give_up(error)
    return results


def _needs_a_copy(literal: Step) -> bool:
    """Whether a trial needs more of the whole run than the script's own graph can tell."""
    called = [node for node in literal.order if node.dtypes and calls.is_called(node)]
    return literal.has_functions or any(node.type not in roles.ONLY_TALK for node in called)
