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

from graphsync import compat
from graphsync.auto import report
from graphsync.auto.comparison import Comparison
from graphsync.auto.policy import SHORTEST_SECS
from graphsync.auto.replicas import Failure, Replicas
from graphsync.auto.sessions import Ends, SessionState
from graphsync.auto.steps import Kind, Record
from graphsync.partition.plan import Inputs, Plan
from graphsync.partition.step import Step
from graphsync.process.exits import stop_job
from graphsync.runtime.job import Job
from graphsync.util import errors

_UNWATCHED = 200  # Runs of a step that is too short to split, between two that are timed.


class Chief:
    def __init__(self, job: Job, always_splits: bool, comparison: Comparison | None) -> None:
        self.job, self.comparison, self._always_splits = job, comparison, always_splits
        self.size, self._pid = job.group.size(), os.getpid()
        self._records: dict[Record, None] = {}
        self._between_secs, self._last_end = 0.0, None  # type: float, float | None
        self._busy = threading.Lock()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="graphsync-split", daemon=True).start()
        atexit.register(self._report)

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

    def close(self, state: SessionState) -> None:
        replicas, state.replicas, state.by_ids = state.replicas, None, {}
        if replicas is not None and os.getpid() == self._pid:
            self._calls.put((replicas.close, Future()))  # It may come from the garbage collector.

    def gather_slots(self, state: SessionState, ends: Ends) -> None:
        """Before the script's own graph runs."""
        replicas = state.replicas
        if (
            replicas is not None
            and replicas.sharded
            and not ends.used.isdisjoint([*replicas.sharded])
        ):
            if os.getpid() != self._pid:
                raise errors.SetupError(
                    "a forked child cannot reach the optimizer's slots, which are spread over the "
                    "workers. Save or fetch them in the script's own process."
                )
            self._with_executors(functools.partial(replicas.gather_slots, ends.used))

    def run(self, state: SessionState, ends: Ends, feeds: Inputs, whole: Callable[[], Any]) -> Any:
        flags = {n: bool(v) for n, v in feeds.items() if v.dtype == np.bool_ and not v.ndim}
        key = frozenset(feeds), frozenset(flags.items())
        if key not in ends.kinds:
            ends.kinds[key] = Kind(state.sess, ends.fetches, ends.targets, list(feeds), flags)
        kind, began = ends.kinds[key], time.perf_counter()
        record, is_main = kind.record, threading.current_thread() is threading.main_thread()
        if is_main and self._last_end is not None:
            self._between_secs += began - self._last_end
        record.runs += 1
        is_wanted = (self._always_splits or record.policy.is_splitting) and os.getpid() == self._pid
        try:
            step = kind.read_graph() if is_wanted and self.size > 1 else None
            if step is not None:
                return self._split(state, ends, kind, step, feeds)
            self.gather_slots(state, ends)
            try:
                results = whole()
            finally:
                state.alone.add(ends)
            record.policy.note_whole(time.perf_counter() - began)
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
            if record.runs > 1 or record.split_runs:
                self._records[record] = None
            if threading.current_thread() is threading.main_thread():
                self._last_end = ended if is_main and record.split_runs else None

    def _split(self, state: SessionState, ends: Ends, kind: Kind, step: Step, feeds: Inputs) -> Any:
        record, began = kind.record, time.perf_counter()
        inputs = kind.take_input(step, feeds)
        input_secs, failure = time.perf_counter() - began, None
        # Another thread's step may be waiting for something that this one does.
        if self._busy.acquire(timeout=float(self._always_splits)):
            try:
                shards = self._always_splits or record.policy.is_sharding
                found = kind.plan_for(step, inputs, self.size, self.comparison is not None, shards)
                if found is not None:
                    replicas = self._replicas_of(state)
                    has_set_up = not replicas.has(found[0])
                    results = self._run_plan(state, kind, step, inputs, *found)
                    secs = time.perf_counter() - began
                    record.policy.note_split(secs, has_set_up, found[0].shardable_elements)
                    record.is_sharded = bool(found[0].shares)
                    record.split_runs += 1
                    record.split_secs += secs
                    record.input_secs += input_secs
                    return results
            except Failure as caught:
                failure, inputs = caught, {**inputs, **replicas.drawn}
            finally:
                self._busy.release()
        if failure is not None and failure.is_final:
            compat.with_errors_of(state.sess, _raise, failure.error)
        self.gather_slots(state, ends)
        try:
            results = kind.run_whole(step, inputs)  # After a failure, it raises TensorFlow's own.
        finally:
            state.alone.add(ends)
        if failure is not None:
            kind.refuse(f"it has failed when split, and not when whole: {_first_line(failure)}")
        return results

    def _replicas_of(self, state: SessionState) -> Replicas:
        if state.replicas is None:
            state.replicas = Replicas(self.job.group, state.sess, state.config, state.spare_pool)
        state.note_what_is_stale(state.replicas)
        return state.replicas

    def _run_plan(
        self, state: SessionState, kind: Kind, step: Step, inputs: Inputs, plan: Plan, rows: int
    ) -> Any:
        replicas = self._replicas_of(state)
        call = functools.partial(replicas.run, plan, inputs, rows)
        if self.comparison is None:
            return self._with_executors(call)
        compare = functools.partial(self.comparison.run, replicas, kind, step, plan, inputs, rows)
        results = self._with_executors(compare)
        if self.comparison.has_seen_enough:
            self._end_check()
        return results

    def on_script_end(self, error: BaseException | None) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if self.comparison is not None and is_clean and os.getpid() == self._pid:
            self._end_check()

    def _end_check(self) -> NoReturn:
        assert self.comparison is not None
        self.comparison.finish(self.job, list(self._records))

    def _report(self) -> None:
        if os.getpid() == self._pid and self.size > 1:
            report.show(list(self._records), self.size, self._between_secs)


def _raise(error: Exception) -> NoReturn:
    raise error


def _first_line(failure: Failure) -> str:
    return next(filter(None, str(failure).splitlines()), "")[:200]
