"""Makes one run of a step that does not fit in memory: segment by segment, and part by part.

Nothing is written before the last stage, unless the old value has been put aside. So up to then
the run can be made again: in more parts if memory runs out, or in another number to compare with.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import differences, streams
from graphsync.auto.fitting import Choice, Fitter
from graphsync.auto.kept import Turn
from graphsync.auto.records import Fitted, Record, Refusal
from graphsync.auto.replicas import Failure
from graphsync.auto.room import Reading
from graphsync.auto.sessions import FetchSet, SessionState
from graphsync.auto.streams import Start
from graphsync.cluster import memory
from graphsync.compat import tf
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.layouts import Position
from graphsync.partition.lowering.crossing import Slot
from graphsync.partition.lowering.lowered import Lowered
from graphsync.partition.memory.stages import is_pass
from graphsync.partition.memory.tasks import Value
from graphsync.util import frames

Samples = Mapping[Slot, np.ndarray]
AFTER_A_FAILURE = 0.75  # The share of a failed estimate that the next attempt may have.
_PRECISION = 1e-2  # A ReLU's kink or a tie may take another way in a part of another size.
_TIMES_THE_ROUNDING = 8


class PartsRun:
    """One run of a step that has to be cut, with all the attempts that it takes."""

    def __init__(
        self,
        state: SessionState,
        fetch_set: FetchSet,
        fitter: Fitter,
        record: Record,
        inputs: Inputs,
        read_memory: Callable[..., Reading],
    ) -> None:
        self.choice: Choice | None = None
        self.always_compares = False
        self.resident_bytes = 0  # Of the process, when the plan had been loaded.
        self._state, self._fetch_set, self._fitter, self._record = state, fetch_set, fitter, record
        self._inputs, self._read_memory = inputs, read_memory
        self._replicas, self._journal = state.current_replicas(), state.callbacks.journal
        self._is_tight = True
        self._starts: dict[str, Start] = {}
        self._before: dict[str, np.ndarray] = {}  # The variables that are written early.

    def results(self) -> list[Any]:
        """The values of the step's fetches. It raises DoesNotFit, or an op's own error."""
        try:
            while True:
                choice = self.choice = self._choose()
                try:
                    results = self._attempt(choice)
                    if results is not None:
                        return results
                except Failure as failure:
                    self._after_failure(failure, choice)
                self._replicas.store.restore(self._before)
        finally:
            self._replicas.workers.kept.clear()
            if self.choice is not None and self.choice.fit.workers < self._replicas.workers.size:
                self._state.alone.add(self._fetch_set)

    def _choose(self) -> Choice:
        """Chooses a cut and loads it.

        That takes memory too, so it then checks that it still fits.
        """
        choice = self._loaded_choice(self._read_memory(trims=False))
        if choice is not None and not self._is_tight:
            return choice
        reserved = self._fitter.bytes_to_prepare(self._inputs)
        while True:
            reading = self._read_memory()
            choice = self._loaded_choice(reading)
            if choice is not None:
                self.resident_bytes = self.resident_bytes or memory.resident_bytes()
                return choice
            known = self._fitter.known_choice(self._inputs, reading)
            self._load(known or self._fitter.new_choice(self._inputs, reading, reserved))
            reserved *= 2

    def _loaded_choice(self, reading: Reading) -> Choice | None:
        """The best of the known ways to fit, if the workers have it. It also sets `_is_tight`."""
        choice = self._fitter.known_choice(self._inputs, reading)
        if choice is None or not self._replicas.has(choice.cut.lowered[0]):
            return None
        usage = choice.fit.usage
        self._is_tight = reading.is_tight_for(usage.device) or 2 * usage.host > reading.host_room
        self._is_tight |= self._fitter.most_bytes < math.inf  # The estimate has been too low.
        return choice

    def _load(self, choice: Choice) -> None:
        self._state.prepare_draws(choice.fit.graph.plan.program.step)
        self._replicas.load(choice.cut.lowered, is_alone=choice.fit.workers == 1)
        for lowered in choice.cut.lowered:
            for graph_def in lowered.graphs.values():
                graph_def.Clear()  # The Sessions have the nodes now.

    def _after_failure(self, failure: Failure, choice: Choice) -> None:
        is_memory = isinstance(failure.error, tf.errors.ResourceExhaustedError)
        if self._journal.is_committed or not is_memory:
            if not self._journal.is_committed:
                self._replicas.store.restore(self._before)
            compat.with_errors_of(self._state.sess, failure.raise_error)
        self._record.allocation_failures += 1
        self._fitter.note_too_much(AFTER_A_FAILURE * choice.fit.usage.device)

    def _attempt(self, choice: Choice) -> list[Any] | None:
        """The step's results, or None if the comparison has found the plan to be wrong."""
        cut, fit, _ = choice
        self._begin(choice)
        passes = [each.stage for each in fit.segments if each.is_per_part]
        count = sum(each.stage <= max(passes, default=-1) for each in fit.segments)
        is_trusted = cut.trusted is not None and not self.always_compares
        if is_trusted or not passes:
            self._run(choice, 0, count)
            is_trusted = self._journal.branches <= (cut.trusted or set())
            if not is_trusted:
                self._replicas.store.restore(self._before)
        if not is_trusted:
            if not self._compare(choice, count):
                return None
            cut.trusted = (cut.trusted or set()) | self._journal.branches
        results = self._run(choice, count, len(fit.segments))
        self._record.fitted[Fitted(fit.workers, fit.parts, fit.passes, cut.repeated_share)] += 1
        return results

    def _begin(self, choice: Choice) -> None:
        """Prepares an attempt.

        Each random stream moves on once, however many attempts there are.
        """
        cut = choice.cut
        found = {s.node.name: s for lowered in cut.lowered for s in lowered.streams}
        new = [stream for name, stream in found.items() if name not in self._starts]
        drawn = {
            call.node.name for each in cut.lowered for call in each.calls.values() if call.node
        }
        if not drawn.isdisjoint(name for name, start in self._starts.items() if start.is_scripts):
            raise streams.LostStream
        self._starts.update(self._state.streams.starts(new, choice.given, self._journal.kept, True))
        self._before = self._replicas.store.copies_of(cut.written_early)

    def _run(self, choice: Choice, first: int, end: int, is_reversed: bool = False) -> list[Any]:
        """Runs the segments from `first` to before `end`. Returns the fetches of the last."""
        results: list[Any] = []
        numbered = list(enumerate(zip(choice.fit.segments, choice.cut.lowered)))[first:end]
        for stage, members in itertools.groupby(numbered, key=lambda each: each[1][0].stage):
            parts = list(range(choice.fit.parts if is_pass(stage) else 1))
            if is_reversed:
                parts.reverse()
            for part, (place, (_, lowered)) in itertools.product(parts, members):
                is_first = part == parts[0]
                begins_step = is_first and place == 0
                turn = Turn(part, is_first, part == parts[-1], begins_step, self._is_tight)
                self._journal.rewind()
                results = self._replicas.run(lowered, self._feeds(choice, lowered, part), turn)
        return results

    def _feeds(self, choice: Choice, lowered: Lowered, part: int) -> list[list[np.ndarray]]:
        """Each worker's feeds for one part of a segment."""
        _, fit, given = choice
        found = []
        for rank in range(fit.workers):
            position = Position(rank, fit.workers, part, fit.parts)
            values = lowered.values_for(self._inputs, given, position)
            found.append(values + streams.states(lowered.streams, self._starts, given, position))
        return found

    # The comparison.

    def _compare(self, choice: Choice, count: int) -> bool:
        """Makes the passes, which are the first `count` segments. Returns whether they hold."""
        fit, reading = choice.fit, self._read_memory()
        other = None
        if not fit.graph.plan.schedule.final and fit.workers * fit.parts > 1:
            other = self._fitter.with_other_parts(choice, reading.device, reading.room())
            if other is None:
                self._record.note_obstacle("it was not compared, as no other number of parts fits")
        if other is None:
            self._run(choice, 0, count)
            return True
        if not self._replicas.has(other.cut.lowered[0]):
            self._load(other)
        theirs = self._samples(other)
        self._replicas.store.restore(self._before)
        ours = self._samples(choice)
        self._record.compared_runs += 1
        precision = differences.COARSE if self._state.has_gpus else _PRECISION
        if _first_difference(ours, theirs, precision) is None:
            return True
        self._replicas.store.restore(self._before)
        again = self._samples(choice, is_reversed=True)
        found = _first_difference(ours, theirs, precision, again)
        if found is not None:
            self._note_wrong(choice, *found)
        return found is None

    def _samples(self, choice: Choice, is_reversed: bool = False) -> Samples:
        kept, segments = self._replicas.workers.kept, choice.fit.segments
        count = 1 + max(place for place, each in enumerate(segments) if each.is_per_part)
        samples = kept.samples = {}
        try:
            self._run(choice, 0, count, is_reversed)
        finally:
            kept.samples = None
        return samples

    def _note_wrong(self, choice: Choice, slot: Slot, how: str) -> None:
        values: Sequence[Value] = [v for task in choice.fit.graph.tasks for v in task.outputs]
        op = next(value.tensor.node.op for value in values if value.number == slot.value)
        self._fitter.may_use_rules = False
        self._record.refusal = Refusal.DIFFERS
        self._record.reason = (
            f"{op.name} ({op.type}) changes with the number of parts, {how} ({frames.line_of(op)})"
        )


def _first_difference(
    ours: Samples, theirs: Samples, precision: float, again: Samples | None = None
) -> tuple[Slot, str] | None:
    """The first slot whose samples differ by more than rounding, and how.

    `again` has the same parts in another order, which shows how far rounding is magnified.
    """
    noise = differences.noise_among(list(theirs.values()))
    for slot, sample in ours.items():
        rounding = 0.0
        if again is not None and again[slot].shape == sample.shape:
            rounding = _TIMES_THE_ROUNDING * differences.magnitude(sample - again[slot])
        how = differences.difference(sample, theirs[slot], precision, noise + rounding)
        if how is not None:
            return slot, how
    return None
