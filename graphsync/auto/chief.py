"""Runs each of the script's steps: split over the workers where that pays, and otherwise whole."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import threading
import time
from concurrent.futures import Future, wait
from typing import Any, Callable, NoReturn

import numpy as np

from graphsync.auto import report, running
from graphsync.auto.checking import Check
from graphsync.auto.kinds import Kind
from graphsync.auto.policy import SHORTEST_SECS, Budget, Policy
from graphsync.auto.records import Record
from graphsync.auto.running import Run, Way, Wishes
from graphsync.auto.sessions import Ends, SessionState
from graphsync.check import files
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.plan import Options
from graphsync.partition.step.step import Request, Step
from graphsync.process.exits import stop_job
from graphsync.runtime.job import Job
from graphsync.util import errors

_UNWATCHED = 200  # Runs of a step that is too short to split, between two that are timed.
_CLOSING_SECS = 30


class Chief:
    def __init__(self, job: Job, always_splits: bool, check: Check | None) -> None:
        self.job, self.check, self._always_splits = job, check, always_splits
        self._budget = Budget()
        self.size, self._pid = job.group.size(), os.getpid()
        self._records: dict[Record, None] = {}
        self._between_secs, self._last_end = 0.0, None  # type: float, float | None
        self._busy = threading.Lock()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._server = threading.Thread(target=self._serve, name="graphsync-split", daemon=True)
        self._server.start()
        atexit.register(self._finish)

    def _serve(self) -> None:
        """Signal handlers raise in the main thread, and must not cut the workers' talk short."""
        while True:
            call, future = self._calls.get()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del call, future

    def _with_executors(self, call: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        self._calls.put((call, future))
        try:
            return future.result()
        except errors.Error as error:
            stop_job(str(error))
        finally:
            wait([future])  # As in TensorFlow, Ctrl-C takes effect when the step has ended.

    @property
    def is_serving(self) -> bool:
        """Whether the caller is graphsync itself, in the middle of a step."""
        return threading.current_thread() is self._server

    def close(self, state: SessionState) -> None:
        replicas, state.replicas, state.by_ids = state.replicas, None, {}
        if replicas is not None and os.getpid() == self._pid:
            # It may come from the garbage collector.
            self._calls.put((replicas.workers.close, Future()))

    def catch_up(self, state: SessionState, ends: Ends) -> None:
        """Before the script's own graph runs these."""
        if state.lags_for(ends):
            if os.getpid() != self._pid:
                raise errors.SetupError(
                    "a forked child cannot reach the optimizer's slots or the random numbers, "
                    "which are spread over the workers. Run this in the script's own process."
                )
            self._with_executors(functools.partial(state.catch_up, ends))

    def _kind(self, state: SessionState, ends: Ends, feeds: Inputs) -> Kind:
        flags = {n: bool(v) for n, v in feeds.items() if v.dtype == np.bool_ and not v.ndim}
        key = frozenset(feeds), frozenset(flags.items())
        if key not in ends.kinds:
            graph = state.sess.graph
            fed = list(map(graph.get_tensor_by_name, feeds))
            request = Request(graph, ends.fetches, ends.targets, fed, flags)
            policy = Policy(self._budget, self.size)
            ends.kinds[key] = Kind(state.sess, request, Record(policy), Options())
        return ends.kinds[key]

    def _wants_split(self, ends: Ends, record: Record) -> bool:
        if self.size == 1 or record.refusal is not None or os.getpid() != self._pid:
            return False
        if self._always_splits:
            return self.check is not None or record.policy.is_worth_forcing(
                ends.extent(), bool(ends.reach.written)
            )
        return record.policy.is_splitting

    def run(self, state: SessionState, ends: Ends, feeds: Inputs, whole: Callable[[], Any]) -> Any:
        kind, began = self._kind(state, ends, feeds), time.perf_counter()
        record, is_main = kind.record, threading.current_thread() is threading.main_thread()
        if is_main and self._last_end is not None:
            self._between_secs += began - self._last_end
        record.runs += 1
        try:
            step = kind.read() if self._wants_split(ends, record) else None
            if step is not None and state.streams.lacks_kernels_for(step):
                return running.find_kernels(state, kind, step, feeds)
            if step is not None:
                return self._split(state, ends, kind, step, feeds, began)
            self.catch_up(state, ends)
            try:
                results = whole()
            finally:
                state.alone.add(ends)
            if record.refusal is None:
                record.policy.note_whole(time.perf_counter() - began, ends.extent)
            usual = record.policy.whole_secs
            if record.runs > 8 and usual and usual < SHORTEST_SECS and not self._always_splits:
                ends.unwatched = _UNWATCHED
                record.runs += _UNWATCHED
                record.secs += _UNWATCHED * usual
                is_main = False
            return results
        finally:
            ended = time.perf_counter()
            record.secs += ended - began
            if record.runs > 1 or record.split_runs or record.has_fault:
                self._records[record] = None
            if threading.current_thread() is threading.main_thread():
                self._last_end = ended if is_main and record.split_runs else None
            if self.check is not None and self.check.has_seen_enough:
                self._end_check()

    def _split(
        self, state: SessionState, ends: Ends, kind: Kind, step: Step, feeds: Inputs, began: float
    ) -> Any:
        record, policy, taking = kind.record, kind.record.policy, time.perf_counter()
        if step.taken or step.input_targets:
            self.catch_up(state, ends.of_input(step))
        inputs = kind.take_input(step, feeds)
        input_secs = time.perf_counter() - taking
        # Another thread's step may be waiting for something that this one does.
        if not self._busy.acquire(timeout=1.0 if self._always_splits else 0.0):
            self.catch_up(state, ends)
            try:
                return kind.run_whole(step, inputs)
            finally:
                state.alone.add(ends)
        try:
            if self.check is not None:
                files.protect()
            compared = record.compared_runs
            run = Run(state, ends, kind, step, inputs, self._wishes(policy, began))
            results = self._with_executors(run.results)
        finally:
            self._busy.release()
        secs = time.perf_counter() - began
        if run.way is Way.WHOLE or run.planned is None:
            policy.note_unsplit(secs)
        else:
            policy.note_split(secs, run.way is Way.SET_UP, run.planned.shardable_elements)
            record.is_sharded = run.planned.plan.is_sharded
            record.split_runs += 1
            record.split_secs += secs
            record.input_secs += input_secs
        if self.check is not None:
            self.check.note(record, record.compared_runs > compared, bool(ends.reach.written))
        return results

    def _wishes(self, policy: Policy, began: float) -> Wishes:
        def may_search() -> bool:
            return policy.may_search(time.perf_counter() - began)

        if not self._always_splits:
            return Wishes(policy.may_set_up, may_search, policy.is_sharding)
        checks = self.check is not None
        return Wishes(lambda: True, is_sharded=True, always_compares=checks, may_not_fit=not checks)

    def on_script_end(self, error: BaseException | None) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if self.check is not None and is_clean and os.getpid() == self._pid:
            self._end_check()

    def _end_check(self) -> NoReturn:
        assert self.check is not None
        self.check.finish(self.job, list(self._records))

    def _finish(self) -> None:
        if os.getpid() == self._pid and self.size > 1:
            # The process would abort if Python ended while that thread is inside TensorFlow.
            is_idle: Future[None] = Future()
            self._calls.put((lambda: None, is_idle))
            wait([is_idle], _CLOSING_SECS)
            report.show(list(self._records), self.size, self._between_secs)
