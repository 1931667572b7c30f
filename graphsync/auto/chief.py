"""Runs each of the script's steps: split over the workers where that pays, and otherwise whole."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
from concurrent.futures import Future, wait
from typing import Any, Callable, NoReturn, TypeVar

import numpy as np

from graphsync.auto import report, running
from graphsync.auto.checking import Check
from graphsync.auto.holding import Holding
from graphsync.auto.journal import Journal
from graphsync.auto.kinds import StepKind
from graphsync.auto.policy import SHORTEST_SECS, Budget, Policy
from graphsync.auto.records import Record
from graphsync.auto.room import Limit
from graphsync.auto.running import Run, Way, Wishes
from graphsync.auto.sessions import FetchSet, SessionState
from graphsync.auto.watching import Verdict, Watch
from graphsync.check import files
from graphsync.cluster import memory
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.plan import Options
from graphsync.partition.step.step import Request, Step
from graphsync.process.exits import stop_job
from graphsync.runtime.job import Job
from graphsync.util import errors

_UNWATCHED = 200  # Runs of a step that is too short to split, between two that are timed.
_CLOSING_SECS = 30
_COPIES_TO_COMPARE = 6  # Of a step's variables, counting their gradients.


Result = TypeVar("Result")


class Call:
    """One `Session.run` of the script's."""

    def __init__(
        self,
        state: SessionState,
        fetch_set: FetchSet,
        kind: StepKind,
        feeds: Inputs,
        whole: Callable[[], list[Any]],
        began: float,
    ) -> None:
        self.state, self.fetch_set, self.kind, self.began = state, fetch_set, kind, began
        self.inputs = feeds  # Once the input `is_taken`, they include that.
        self.whole = whole  # Runs what is left of it, in the script's own graph.
        self.is_taken = False
        self.input_secs = 0.0


class Chief:
    """Decides how each run of the script's is made. There is one in the script's process."""

    protects_files = False  # Whether the script is kept from changing the user's.

    def __init__(self, job: Job, always_splits: bool, check: Check | None, limit: Limit) -> None:
        self.job, self.check, self._always_splits = job, check, always_splits
        self.limit = limit
        self.protects_files |= check is not None
        self._budget = Budget()
        self.size, self._pid = job.group.size(), os.getpid()
        self._records: dict[Record, None] = {}
        self._between_secs = 0.0  # What the script has spent between two timed runs.
        self._last_end: float | None = None
        self._busy = threading.Lock()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._server = threading.Thread(target=self._serve, name="graphsync-split", daemon=True)
        self._server.start()
        atexit.register(self._finish)

    def _serve(self) -> None:
        """Makes the calls that talk to the executors, out of reach of signal handlers."""
        while True:
            call, future = self._calls.get()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del call, future

    def _with_executors(self, call: Callable[[], Result]) -> Result:
        future: Future[Any] = Future()
        self._calls.put((call, future))
        try:
            return future.result()
        except errors.Error as error:
            stop_job(str(error))
        finally:
            wait([future])  # As in TensorFlow, Ctrl-C takes effect when the step has ended.

    def _exclusively(self, call: Callable[[], Result]) -> Result:
        """Makes the call once no other is under way, as each may take all the memory."""
        with self._busy:
            return self._with_executors(call)

    @property
    def is_serving(self) -> bool:
        """Whether the caller is graphsync itself, in the middle of a step."""
        return threading.current_thread() is self._server

    def new_holding(self, state: SessionState) -> Holding:
        return Holding(state, self.limit, self.size)

    def close(self, state: SessionState) -> None:
        replicas, state.replicas, state.by_ids = state.replicas, None, {}
        if replicas is not None and os.getpid() == self._pid:
            # It may come from the garbage collector.
            self._calls.put((replicas.workers.close, Future()))

    def catch_up(self, state: SessionState, fetch_set: FetchSet) -> None:
        """Brings the script's own graph up to date, before it runs the fetch set."""
        if state.lags_for(fetch_set):
            if os.getpid() != self._pid:
                raise errors.SetupError(
                    "a forked child cannot reach the variables or the random numbers "
                    "that are spread over the workers. Run this in the script's own process."
                )
            self._with_executors(functools.partial(state.catch_up, fetch_set))

    def _kind(self, state: SessionState, fetch_set: FetchSet, feeds: Inputs) -> StepKind:
        flags = {n: bool(v) for n, v in feeds.items() if v.dtype == np.bool_ and not v.ndim}
        key = frozenset(feeds), frozenset(flags.items())
        if key not in fetch_set.kinds:
            graph = state.sess.graph
            fed = list(map(graph.get_tensor_by_name, feeds))
            request = Request(graph, fetch_set.fetches, fetch_set.targets, fed, flags)
            policy = Policy(self._budget, self.size)
            kind = StepKind(state.sess, request, Record(policy), Options())
            kind.watch = Watch(state, fetch_set, kind, self.limit, self.size)
            fetch_set.kinds[key] = kind
        return fetch_set.kinds[key]

    def _wants_split(self, fetch_set: FetchSet, record: Record) -> bool:
        if self.size == 1 or record.refusal is not None or os.getpid() != self._pid:
            return False
        if self._always_splits:
            return self.check is not None or record.policy.is_worth_forcing(
                fetch_set.extent(), bool(fetch_set.reach.written)
            )
        return record.policy.is_splitting

    def run(
        self,
        state: SessionState,
        fetch_set: FetchSet,
        feeds: Inputs,
        whole: Callable[[], list[Any]],
        has_options: bool,
    ) -> list[Any]:
        """Makes one of the script's runs, of which `whole` would be its own way.

        One that `has_options`, such as a trace, is left to the script's graph if it fits.
        """
        kind, began = self._kind(state, fetch_set, feeds), time.perf_counter()
        record, is_main = kind.record, threading.current_thread() is threading.main_thread()
        if is_main and self._last_end is not None:
            self._between_secs += began - self._last_end
        record.runs += 1
        try:
            return self._run(Call(state, fetch_set, kind, feeds, whole, began), has_options)
        finally:
            ended = time.perf_counter()
            record.secs += ended - began
            kind.watch.after_run()
            if record.runs > 1 or record.is_notable:
                self._records[record] = None
            if is_main:
                is_timed = not fetch_set.unwatched and (record.split_runs or record.fitted)
                self._last_end = ended if is_timed else None
            if self.check is not None and self.check.has_seen_enough:
                self._end_check()

    def _run(self, call: Call, has_options: bool) -> list[Any]:
        state, kind, watch = call.state, call.kind, call.kind.watch
        if os.getpid() != self._pid:
            return self._whole(call)
        if state.holding.has_new_variables(call.fetch_set):
            self._exclusively(state.holding.place_new_variables)
        if state.holding.is_transfer(call.fetch_set) or (watch.step is None and watch.is_cut):
            given = call.fetch_set, call.inputs, kind.record.line
            return self._exclusively(functools.partial(state.holding.transfer, *given))
        if watch.takes_input and (watch.is_cut or not has_options):
            self._take_input(call, watch.step)
        verdict = watch.verdict(call.inputs)
        if has_options and verdict is not Verdict.TOO_LARGE:
            return self._whole(call)
        if verdict is not Verdict.TOO_LARGE and watch.should_find_kernels:
            return running.find_kernels(state, kind, watch.step, call.inputs, call.is_taken)
        if verdict is not Verdict.FITS:
            return self._fit(call, verdict)
        step = kind.read() if self._wants_split(call.fetch_set, kind.record) else None
        if step is None:
            return self._whole(call)
        if state.streams.lacks_kernels_for(step):
            return running.find_kernels(state, kind, step, call.inputs, call.is_taken)
        if not call.is_taken:
            self._take_input(call, step)
        if watch.has_room_for(_COPIES_TO_COMPARE * call.fetch_set.extent().variable_bytes):
            return self._split(call, step)
        if self._always_splits:
            return self._fit(call, Verdict.TOO_LARGE)
        kind.record.reason = "there is too little memory to compare a plan with it"
        return self._whole(call)

    def _take_input(self, call: Call, step: Step) -> None:
        began = time.perf_counter()
        if step.taken or step.input_targets:
            self.catch_up(call.state, call.fetch_set.of_input(step))
        call.inputs, call.is_taken = call.kind.take_input(step, call.inputs), True
        call.whole = functools.partial(call.kind.run_whole, step, call.inputs)
        call.input_secs = time.perf_counter() - began

    def _whole(self, call: Call) -> list[Any]:
        fetch_set, record = call.fetch_set, call.kind.record
        self.catch_up(call.state, fetch_set)
        try:
            with memory.without_gaps() if call.kind.watch.is_tight else contextlib.nullcontext():
                results = call.whole()
        finally:
            call.state.note_whole(fetch_set)
        if record.refusal is None:
            record.policy.note_whole(time.perf_counter() - call.began, fetch_set.extent)
        usual = record.policy.whole_secs
        is_short = record.runs > 8 and usual is not None and usual < SHORTEST_SECS
        if is_short and not self._always_splits and call.kind.watch.is_idle:
            fetch_set.unwatched = _UNWATCHED
            fetch_set.fed_bytes = sum(value.nbytes for value in call.inputs.values())
            record.runs += _UNWATCHED
            record.secs += _UNWATCHED * (usual or 0)
        return results

    def _fit(self, call: Call, verdict: Verdict, journal: Journal | None = None) -> list[Any]:
        record, checks = call.kind.record, self.check is not None
        if checks:
            files.protect()
        compared = record.compared_runs
        run = functools.partial(call.kind.watch.run, verdict, call.inputs, checks, journal)
        results = self._exclusively(run)
        if self.check is not None:
            self.check.note(
                record, record.compared_runs > compared, bool(call.fetch_set.reach.written)
            )
        return results

    def _split(self, call: Call, step: Step) -> list[Any]:
        state, fetch_set, kind, began = call.state, call.fetch_set, call.kind, call.began
        record, policy = kind.record, kind.record.policy
        # Another thread's step may be waiting for something that this one does.
        if not self._busy.acquire(timeout=1.0 if self._always_splits else 0.0):
            self.catch_up(state, fetch_set)
            try:
                return call.whole()
            finally:
                state.note_whole(fetch_set)
        try:
            if self.check is not None:
                files.protect()
            compared = record.compared_runs
            run = Run(state, fetch_set, kind, step, call.inputs, self._wishes(policy, began))
            try:
                results = self._with_executors(run.results)
            finally:
                self._busy.release()
        except running.OutOfMemory as error:
            kind.watch.note_allocation_failure(call.inputs)
            return self._fit(call, Verdict.TOO_LARGE, error.journal)
        secs = time.perf_counter() - began
        if run.way is Way.WHOLE or run.planned is None:
            policy.note_unsplit(secs)
        else:
            policy.note_split(secs, run.way is Way.SET_UP, run.planned.shardable_elements)
            record.is_sharded = run.planned.plan.is_sharded
            record.split_runs += 1
            record.split_secs += secs
            record.input_secs += call.input_secs
        if self.check is not None:
            self.check.note(record, record.compared_runs > compared, bool(fetch_set.reach.written))
        return results

    def _wishes(self, policy: Policy, began: float) -> Wishes:
        def may_search() -> bool:
            return policy.may_search(time.perf_counter() - began)

        if not self._always_splits:
            return Wishes(policy.may_set_up, may_search, policy.is_sharding)
        return Wishes(lambda: True, is_sharded=True, always_compares=self.check is not None)

    def on_script_end(self, error: BaseException | None) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if self.check is not None and is_clean and os.getpid() == self._pid:
            self._end_check()

    def _end_check(self) -> NoReturn:
        assert self.check is not None
        self.check.finish(self.job, list(self._records))

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            # The process would abort if Python ended while that thread is inside TensorFlow.
            is_idle: Future[None] = Future()
            self._calls.put((lambda: None, is_idle))
            wait([is_idle], _CLOSING_SECS)
            report.show(list(self._records), self.size, self._between_secs, self.limit.given)
