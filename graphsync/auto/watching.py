"""Keeps the runs of one kind of step within the limit on memory."""

from __future__ import annotations

import enum
import functools
from typing import Any, Callable, Hashable

from graphsync import compat
from graphsync.auto import parts, shortage
from graphsync.auto.fitting import DoesNotFit, Fitter
from graphsync.auto.journal import Journal
from graphsync.auto.kinds import StepKind, copy_of_whole
from graphsync.auto.parts import PartsRun
from graphsync.auto.room import Limit, Reading
from graphsync.auto.sessions import FetchSet, SessionState
from graphsync.auto.streams import LostStream
from graphsync.cluster import memory
from graphsync.compat import tf
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.layouts import Share
from graphsync.partition.lowering import calls
from graphsync.partition.memory import footprint
from graphsync.partition.sharding import NeedsWhole
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import Unsplittable
from graphsync.partition.step.step import Step

_FIRST_RUNS = 3  # Batches that have had one length so often are taken to keep it.
_FAR = 64  # No later batch is expected to need so many times what an earlier one did.
_NEAR_ON_A_CARD = 8  # A step that needs this fraction of a card may yet fail on it.
BYTES_TO_PREPARE_AN_OP = 6 << 10  # What TensorFlow needs for its kernels and its executor.
_MUCH_BYTES = 64 << 20
_SURELY_TOO_MUCH = 1.5


class Verdict(enum.Enum):
    FITS = "the step runs as it would with no limit"
    MAY_FIT = "it runs whole, but so that it can be repeated if the card's allocator fails"
    TOO_LARGE = "it has to be cut"


class Watch:
    """Estimates the memory of each run of one kind of step, and makes those that must be cut."""

    def __init__(
        self, state: SessionState, fetch_set: FetchSet, kind: StepKind, limit: Limit, size: int
    ) -> None:
        self._state, self._fetch_set, self._kind, self._limit = state, fetch_set, kind, limit
        self._workers = size
        self._shares: dict[str, Share] = {}  # Those for which the fitter plans.
        self.fitter = Fitter(kind.request, kind.options, size)
        self._runs = 0
        self._shapes: set[Hashable] = set()  # Of the inputs of the first runs.
        self._is_near = self._has_been_cut = False
        self.is_tight = False  # Whether a whole run fits only if malloc leaves no gaps.
        self._spare_bytes = float("inf")  # The least that a whole run has left.
        self._estimate, self._peak = 0.0, 0  # Of the present run, and of the process before it.
        self._resident = 0  # Before the present run, if that has been estimated.
        self.step: Step | None = None  # None if its memory cannot be estimated.
        if fetch_set.reach.computes:
            try:
                self.step = self.fitter.whole.step
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.step, self._kind.record.unestimated = None, self._kind.reason_for(error)

    # Before a run.

    @property
    def takes_input(self) -> bool:
        """Whether the batch is to be taken in a run of its own, so that its size can be seen."""
        step = self.step
        if step is None or not (step.taken or step.input_targets):
            return False
        if self._runs < _FIRST_RUNS or self.is_cut:
            return True
        if self._state.streams.lacks_kernels_for(step):  # They may differ from feeds to feeds.
            return True
        shapes = [step.request.graph.get_tensor_by_name(name).shape for name in step.taken]
        if all(shape.is_fully_defined() for shape in shapes):
            return False
        if self._limit.given is not None:
            return True
        has_lengths = not all(shape[1:].is_fully_defined() for shape in shapes if shape.ndims != 0)
        return self._is_near and (has_lengths or len(self._shapes) > 1)

    @property
    def is_cut(self) -> bool:
        """Whether some of its runs cannot be left to the script's graph."""
        return self._has_been_cut or self._state.holding.has_split(self._fetch_set)

    @property
    def is_idle(self) -> bool:
        """Whether runs with feeds that are no larger may go by unseen."""
        return not (self.is_cut or self.is_tight or self.takes_input)

    def has_room_for(self, nbytes: float) -> bool:
        """Whether so many more bytes fit beside the whole step."""
        return nbytes <= self._spare_bytes and not self.is_tight

    def verdict(self, inputs: Inputs) -> Verdict:
        step = self.step
        self._runs, self._estimate, self._peak = self._runs + 1, 0, memory.peak_resident_bytes()
        if step is None or not all(name in inputs for name in step.inputs):
            return Verdict.FITS
        if self._runs <= _FIRST_RUNS:
            self._shapes.add(tuple(inputs[name].shape for name in step.taken))
        if self._cannot_run_whole():
            return Verdict.TOO_LARGE
        try:
            if self.fitter.is_known_to_fit(inputs):
                return Verdict.FITS
            return self._estimated_verdict(inputs)
        except Exception as error:
            self._give_up(error)
            return Verdict.FITS

    def _cannot_run_whole(self) -> bool:
        has_taken_over = self._state.streams.has_taken_over(self._fetch_set.reach.may_draw)
        return has_taken_over or self._state.holding.has_split(self._fetch_set)

    def _estimated_verdict(self, inputs: Inputs) -> Verdict:
        reading = self._read_memory(trims=False)
        needed = self._estimate = self.fitter.whole_bytes(inputs, reading.device)
        reserved = 0 if self._spare_bytes < float("inf") else self._bytes_to_prepare()
        if needed > reading.room(reserved).device:
            reading = self._read_memory()
        self._resident = memory.resident_bytes()
        room = min(reading.room(reserved).device, self.fitter.most_bytes)
        if needed > room:
            return Verdict.TOO_LARGE
        self._is_near |= _FAR * needed > room
        self.is_tight |= reading.is_tight_for(needed, reserved)
        self._spare_bytes = min(self._spare_bytes, room - needed)
        self.fitter.note_fitting(inputs, reading.device)
        is_risky = reading.device is footprint.GPU and _NEAR_ON_A_CARD * needed > room
        return Verdict.MAY_FIT if is_risky else Verdict.FITS

    def _bytes_to_prepare(self) -> int:
        return BYTES_TO_PREPARE_AN_OP * self._fetch_set.extent().ops

    def _read_memory(self, trims: bool = True) -> Reading:
        return self._state.holding.read_memory(trims)

    @property
    def should_find_kernels(self) -> bool:
        """Whether a later batch may be cut, and would need to know where the seeded ops are."""
        if self.step is None or not self._state.streams.lacks_kernels_for(self.step):
            return False
        return self.takes_input or (self._is_near and self._runs == 1)

    # The run.

    def run(
        self,
        verdict: Verdict,
        inputs: Inputs,
        always_compares: bool,
        journal: Journal | None = None,
    ) -> list[Any]:
        """Makes a run that may not fit. The `journal` is that of an attempt that has failed."""
        self._state.callbacks.journal = journal or Journal()
        try:
            if verdict is Verdict.MAY_FIT:
                try:
                    return self._run_whole_or_undo(inputs)
                except tf.errors.ResourceExhaustedError:
                    if self._state.callbacks.journal.is_committed:
                        raise
                    self.note_allocation_failure(inputs)
            return self._run_cut(inputs, always_compares)
        finally:
            self._state.callbacks.journal = Journal()  # It may hold large masks.

    def note_allocation_failure(self, inputs: Inputs) -> None:
        """Notes that a whole run has run out of memory."""
        needed = self.fitter.whole_bytes(inputs, self._read_memory(trims=False).device)
        self._kind.record.allocation_failures += 1
        self.fitter.note_too_much(parts.AFTER_A_FAILURE * needed)

    def _run_whole_or_undo(self, inputs: Inputs) -> list[Any]:
        """Runs the step whole, and undoes its writes if memory runs out.

        TensorFlow updates one layer while it still allocates for the next.
        """
        state, kind, step = self._state, self._kind, self.step
        assert step is not None
        state.catch_up(self._fetch_set)
        replicas = state.current_replicas()
        replicas.prepare(step.variables)
        written = {variable.name for node in step.order for variable in step.written_by(node)}
        before = replicas.store.copies_of(sorted(written))
        called = [node for node in step.order if calls.is_called(node)]
        shown = [node for node in called if not roles.may_be_repeated(node)]
        if any(not roles.is_random(n) and n.type not in roles.PYTHON_CALLS for n in shown):
            state.callbacks.journal.is_committed = True
        run: Callable[[], list[Any]] = functools.partial(kind.run_whole, step, inputs)
        if shown and not state.callbacks.journal.is_committed:
            state.prepare_draws(step)
            copy = copy_of_whole(kind, replicas, mode=calls.Mode.RUN)
            run = functools.partial(
                compat.with_errors_of, state.sess, replicas.run_alone, copy, inputs
            )
        try:
            return run()
        except tf.errors.ResourceExhaustedError:
            replicas.store.restore(before)
            raise
        finally:
            state.note_whole(self._fetch_set)

    def _run_cut(self, inputs: Inputs, always_compares: bool) -> list[Any]:
        holding, record = self._state.holding, self._kind.record
        while True:
            self._follow_the_store()
            run = PartsRun(
                self._state, self._fetch_set, self.fitter, record, inputs, self._read_memory
            )
            run.always_compares = always_compares
            try:
                results = run.results()
                break
            except NeedsWhole as error:
                holding.make_whole(error.name, str(error), record.line)
            except LostStream:
                reason = "its seeded random numbers cannot be followed"
                raise self._refusal(DoesNotFit(None, reason), inputs) from None
            except (DoesNotFit, Unsplittable) as error:
                found = error if isinstance(error, DoesNotFit) else DoesNotFit(None, str(error))
                if run.choice is not None:
                    raise self._refusal(found, inputs) from None
                if found.smallest is None or not holding.split_more():
                    if self._is_worth_a_try(found, inputs):
                        return self._run_whole_anyway(found, inputs)
                    raise self._refusal(found, inputs) from None
        assert run.choice is not None
        self._resident = run.resident_bytes
        self._has_been_cut, self._estimate = True, run.choice.fit.usage.device
        record.split_variables = len(self._shares)
        return results

    def _follow_the_store(self) -> None:
        """Drops the plans if other variables are split now than when they were made."""
        lasting = self._state.current_replicas().store.lasting
        shares = {
            name: lasting[name] for name in self._fetch_set.reach.valued.intersection(lasting)
        }
        if shares != self._shares:
            options = self._kind.options._replace(shares=shares)
            self._shares, self.fitter = shares, self.fitter.with_options(options, self._workers)

    def _is_worth_a_try(self, found: DoesNotFit, inputs: Inputs) -> bool:
        """Whether to run it whole anyway. With no --memory, an estimate alone must not stop it."""
        if self._limit.given is not None or self._kind.record.allocation_failures:
            return False
        if self._cannot_run_whole():
            return False
        reading = self._read_memory()
        needed = self.fitter.whole_bytes(inputs, reading.device)
        return reading.device is footprint.GPU or needed < _SURELY_TOO_MUCH * memory.free_bytes()

    def _run_whole_anyway(self, found: DoesNotFit, inputs: Inputs) -> list[Any]:
        try:
            results = self._run_whole_or_undo(inputs)
        except tf.errors.ResourceExhaustedError as error:
            raise self._refusal(found, inputs) from error
        self.fitter.note_fitting(inputs, self._read_memory(trims=False).device)
        return results

    def _refusal(self, found: DoesNotFit, inputs: Inputs) -> tf.errors.OpError:
        assert self.step is not None
        self._kind.record.was_refused = True
        reading, line = self._read_memory(), self._kind.record.line
        whole_bytes = self.fitter.whole_bytes(inputs, reading.device)
        reserved = self.fitter.bytes_to_prepare(inputs)
        text = shortage.message(
            line,
            found,
            reading,
            self.step.variables,
            whole_bytes,
            reserved,
            self._state.current_replicas().store.absent_bytes(),
        )
        return tf.errors.ResourceExhaustedError(None, None, text)

    def after_run(self) -> None:
        """Measures the process. If it has passed its limit, later runs are given less."""
        if self._resident and self._estimate > _MUCH_BYTES:
            self._limit.note_step(self._resident)
        self._resident = 0
        given, peak = self._limit.given, memory.peak_resident_bytes()
        if given is None or peak <= max(self._peak, given) or not self._estimate:
            return
        reading = self._read_memory()
        if reading.device is footprint.CPU:
            self._kind.record.peak_bytes = peak
            left = (given - reading.used) / (peak - reading.used)
            self.fitter.note_too_much(0.95 * left * self._estimate)
