"""Pairs the workers' requests by key, and runs each pair once all workers have made it.

In each round every worker announces its requests. Those that all have made before, and all make
again, are run at once. The others enter a table of who has asked for what. Every worker holds the
same table, and draws the same conclusions from it in the same order: run this, refuse that. A
worker takes part only while it waits for something, as nothing can complete without it anyway.

The thread that submits a request drives the rounds itself for a moment, which is all it takes
when the workers are in step. After that a background thread takes over.
"""

from __future__ import annotations

import collections
import functools
import threading
import time
from typing import Any, Callable, Iterable, Sequence

from graphsync.engine import exchange, joining, reports
from graphsync.engine.agreement import Entry, Row, Table
from graphsync.engine.endings import Endings
from graphsync.engine.numbers import Numbers
from graphsync.engine.request import (
    END_OF_TRAINING,
    IMMEDIATE,
    JOIN,
    START_OF_TRAINING,
    Request,
)
from graphsync.engine.rounds import Heard, Round
from graphsync.engine.timeline import Recorder
from graphsync.transport.base import LONGEST_PAUSE_SECS, Transport
from graphsync.util import arrays, errors, threads
from graphsync.util.deadline import Deadline

_INLINE_SECS = 0.02
_HANDOVER_SECS = 0.0003
_QUIET_SECS = 0.001  # A wait shorter than this does not look for trouble.
_DEADLOCKED, _CLOSING = 1, 2  # Why a worker calls a round when it has no news.
_OWN_REPORT_SECS = 2  # The time that a group gets to report a deadlock of its own.
_DESCRIBE_AFTER_SECS = 0.01  # For so long all workers may wait for different numbers.


class Engine:
    """One worker's end of the agreement within one group."""

    def __init__(
        self,
        transport: Transport,
        members: reports.Members,
        timeout_secs: float | None,
        deadlock_secs: float | None,
    ) -> None:
        self.transport, self.members = transport, members
        self.me = members.name([transport.rank])
        self.rank, self.size = transport.rank, transport.size
        self.failure: errors.RunError | None = None
        self.coming_failure: errors.RunError | None = None  # One that all workers know of.
        self.on_failure: Callable[[errors.RunError], None] = lambda error: None
        self.on_stop: Callable[[bytes], None] = lambda reason: None
        self.on_stall: Callable[[], None] = lambda: None
        self.recorder: Recorder | None = None
        self.failed_runs = 0
        self._timeout_secs = timeout_secs
        self._deadlock_secs = deadlock_secs
        self._share = functools.partial(exchange.share_object, transport)
        self._endings = Endings(transport, members)
        transport.watch = self._watch
        self._native_path = transport.native_path
        self._native_deadline = Deadline(timeout_secs)
        if self._native_path is not None:
            self._native_path.watch = self._watch_native_path

        self._unsent: collections.deque[Request] = collections.deque()
        self._work = threading.Event()
        self._last_submit = 0.0
        self._serving = False
        self._driving = threading.Lock()
        # The rest belongs to the thread that holds _driving.
        self._sent: dict[Request, Deadline | None] = {}
        self._unlisted: dict[Request, None] = {}  # Those of them that are not in the table.
        self._table, self._numbers = Table(), Numbers()
        self._round: Round | None = None
        self._fruitless, self._fruitless_since = 0, 0.0  # Rounds in a row that have run nothing.
        self._last_news = time.monotonic()
        self._stall: tuple[float, list[str]] = (0, [])  # When it was last seen, and in what.
        self._stuck = 0
        self._refused_steps: dict[float | None, errors.RunError] = {}
        self._exact = arrays.exact_arithmetic()
        if self.size > 1:
            threads.start("engine", self._serve, self._on_thread_failure)

    def post(self, request: Request, asked: float | None = None) -> None:
        """Enters a request. Those that are posted together share their rounds."""
        breakage = self._native_path and self._native_path.breakage
        if breakage:
            self.fail(self._as_failure(breakage))
        request.asked = time.monotonic() if asked is None else asked
        self._unsent.append(request)

    def attend(self, request: Request) -> None:
        """Stays with a posted request only as long as it looks about to complete."""
        if request.done:
            return
        if not request.waits_inline and self.size > 1:
            self._work.set()
            return self.transport.wake()
        self._last_submit = time.monotonic()
        driving = self._driving.acquire(self.size == 1)
        if not driving and self._serving:
            self.transport.wake()  # The background thread makes way, unless it is moving data.
            driving = self._driving.acquire(timeout=_INLINE_SECS)
        if driving:
            try:
                self._drive(request)
            finally:
                self._driving.release()
        else:
            self.transport.wake()
            request.linger(_INLINE_SECS)
        if (self._unsent or self._sent) and not self._work.is_set():
            self._work.set()

    def complete(self, request: Request) -> None:
        """Posts a request and waits for its end, in a thread that is free to wait."""
        self.post(request)
        self.attend(request)
        self.wait(request)

    def wait(self, request: Request) -> None:
        try:
            request.wait()
        except BaseException as error:
            # The request cannot be taken back, and would pair with the peers' next call.
            self.fail(self._as_failure(error))
            raise

    def count_failed_runs(self, count: int) -> None:
        """Sets the count of failed runs, which the workers compare: a retry would be a step out."""
        self.failed_runs = count
        if self._native_path is not None:
            self._native_path.set_failed_runs(count)

    def fail(self, error: errors.RunError) -> None:
        """Makes every pending and later request raise `error`. Any thread may call it."""
        if self.failure is None:
            self.failure = self.coming_failure or error
            if self._native_path is not None:
                self._native_path.close()
            self._work.set()
            self.transport.wake()

    def check_peers(self) -> None:
        """Raises if the job has failed. For a wait that goes on outside the engine."""
        if self.failure is None and self._driving.acquire(blocking=False):
            try:
                self._endings.check_for_failure()
            finally:
                self._driving.release()
        if self.failure is not None and not isinstance(self.failure, errors.PeerFinishedError):
            raise self.failure.again()

    @property
    def quiet_secs(self) -> float:
        return time.monotonic() - self._last_news

    def stalled_in(self) -> list[str]:
        """The collectives that have waited for longer than a report of a deadlock would take."""
        seen, labels = self._stall
        return labels if seen > self._last_news and time.monotonic() - seen < 1 else []

    def leave(self, error: errors.RunError | None = None) -> None:
        """Tells the peers that this worker has finished, or failed with `error`."""
        if error is not None:
            self.fail(error)
        self.fail(errors.PeerFinishedError("this worker has left the job: shutdown() was called"))
        with self._driving:
            self._give_up()
            self.transport.close()

    # Driving the rounds.

    def _serve(self) -> None:
        while self._work.wait():
            # While requests keep coming their own threads drive, and we would only take the GIL.
            while time.monotonic() - self._last_submit < _HANDOVER_SECS:
                time.sleep(_HANDOVER_SECS)
            self._work.clear()
            with self._driving:
                self._serving = True
                self._drive(None)
                self._serving = False
            if self._unsent or self._sent:
                self._work.set()

    def _on_thread_failure(self, error: errors.RunError) -> None:
        self.fail(error)
        with self._driving:
            self._serving = False
            self._give_up()

    def _drive(self, mine: Request | None) -> None:
        """Runs rounds while anything is pending; or briefly, for the sake of one request."""
        began = first = time.monotonic()
        try:
            while self.failure is None and (self._unsent or self._sent):
                if mine is None and self._last_submit > first:
                    break  # The background thread makes way for the one that has submitted.
                if mine is not None and mine.done:
                    break
                if self._advance():
                    if mine in self._sent and not self._unsent and self._fruitless > 1:
                        break  # The peers wait for something else, and are not catching up.
                    began = max(began, self._last_news)
                    continue
                waited = time.monotonic() - began
                if waited > _QUIET_SECS:
                    self._watch(transferring=False)
                at_most = LONGEST_PAUSE_SECS if mine is None else _INLINE_SECS - waited
                if at_most <= 0:
                    break
                if self._unlisted and self._fruitless:
                    at_most = min(at_most, _DESCRIBE_AFTER_SECS)
                if mine is not None and self._native_path is not None:
                    if self._native_path.has_waiting_peers():
                        break  # They may be waiting for an op that needs this thread.
                    at_most = min(at_most, _QUIET_SECS)
                self.transport.pause(waited, at_most)
        except BaseException as error:
            self.fail(self._as_failure(error))
            if not isinstance(error, Exception):
                self._give_up()
                raise
        if self.failure is not None:
            self._give_up()

    def _advance(self) -> bool:
        """Takes the current round as far as it can go now, and says whether it ended."""
        if self._round is None:
            now = time.monotonic()
            is_stale = self._fruitless > 0 and now - self._fruitless_since > _DESCRIBE_AFTER_SECS
            describe = bool(self._table) or is_stale
            has_news = self._unsent or self._stuck or (describe and self._unlisted)
            if not (has_news or self.transport.is_awaited(now - self._last_news)):
                return False
            self._round = self._enter(describe)
            if self._round is None:
                return True
        heard = self._round.hear()
        if heard is None:
            return False
        self._settle(self._round, heard)
        self._round = None
        self._endings.rounds += 1
        return True

    def _enter(self, describe: bool) -> Round | None:
        while self._unsent:
            request = self._unsent[0]
            self._sent[request] = self._unlisted[request] = None
            self._unsent.popleft()
        if self._refused_steps:
            for request in list(self._unlisted):
                if request.step_id is not None and request.step_id in self._refused_steps:
                    self._refuse_one(request, self._refused_steps[request.step_id])
        if not self._sent:
            return None
        stuck, self._stuck = self._stuck, 0
        return Round(self.transport, self._numbers, list(self._unlisted), describe, stuck)

    # Acting on a round, as every other worker does.

    def _settle(self, round: Round, heard: Heard) -> None:
        complete, ambiguous = self._enter_rows(round, heard)
        if heard.agreed or any(message.descriptions for _, message in heard.messages):
            self._last_news = time.monotonic()
        if heard.agreed or complete:
            self._fruitless = 0
        else:
            self._fruitless_since = self._fruitless_since if self._fruitless else time.monotonic()
            self._fruitless += 1
        self._tell_native_path(heard.left)
        for request, payloads in heard.agreed:
            self._run(request, payloads)
        error = self._refuse_twins(*ambiguous[0]) if ambiguous else None
        for row in complete:
            error = error or self._execute(row)
        if error is not None:
            self._refuse(error)
        elif self._table:
            self._settle_leftovers(heard)
        for request in round.requests:
            request.nudge()

    def _enter_rows(self, round: Round, heard: Heard) -> tuple[list[Row], list[tuple[int, Row]]]:
        """The rows that are now complete; and the ambiguous ones, with the worker at fault."""
        complete, ambiguous = [], []
        for rank, message in heard.messages:
            for index, (key, *fields) in enumerate(message.descriptions):
                entry = Entry(*fields)
                row, is_twin = self._table.enter(key, rank, entry)
                if rank == self.rank:
                    row.request = round.described[index]
                    del self._unlisted[row.request]
                if is_twin or entry.is_ambiguous:
                    ambiguous.append((rank, row))
                if len(row.entries) == self.size:
                    complete.append(row)
        return complete, ambiguous

    def _tell_native_path(self, left: int) -> None:
        """Tells the native path what the engine is waiting for.

        That has to precede finishing any request, whose thread may come straight back with the
        next.
        """
        if self._native_path is not None:
            keys: list[Any] = [row.key for row in self._table if len(row.entries) < self.size]
            keys += self._numbers.keys(left)
            places = [key[1] for key in keys if isinstance(key, tuple)]
            self._native_path.follow_engine(
                self._endings.rounds + 1, None if JOIN in keys else places
            )

    def _refuse_twins(self, rank: int, row: Row) -> errors.RunError:
        label = self._share(row.request and row.request.label)[rank]
        return errors.MismatchError(reports.twice_at_once(self.members.name([rank]), label))

    def _execute(self, row: Row) -> errors.RunError | None:
        """Runs a complete row, or returns why its requests are no partners."""
        request, entries = row.request, [row.entries[rank] for rank in range(self.size)]
        assert request is not None
        signatures, hints, payloads, problems, *_ = zip(*entries)
        if any(problems):
            return errors.MismatchError(
                reports.wrong_arguments(self.members, request.label, problems)
            )
        if isinstance(request, joining.JoinRequest):
            request.last = list(row.entries)[-1]
        if signatures.count(signatures[0]) < self.size:
            labels, terms = zip(*self._share((request.label, request.terms())))
            return errors.MismatchError(reports.mismatch(self.members, labels, terms))
        if hints.count(hints[0]) < self.size:
            error = request.examine(self._share)
            if error is not None:
                return error
        elif not any(entry.is_prefetched for entry in entries):
            self._numbers.give(request, payloads)
        self._table.remove(row)
        self._run(request, payloads)
        return None

    def _run(self, request: Request, payloads: Sequence[Any]) -> None:
        if self.failed_runs and request.key == IMMEDIATE:
            self.count_failed_runs(0)  # The workers have met at one place in the script.
        self._numbers.note_updates(request)
        began = time.monotonic()
        with self._exact:
            request.execute(self.transport, payloads)
        self._note_run(request, began)

    def _note_run(self, request: Request, began: float) -> None:
        recorder = self.recorder
        if recorder is not None:
            recorder.record(request, began)
        del self._sent[request]
        self._unlisted.pop(request, None)
        self._last_news = time.monotonic()
        self._endings.forget_refusals()

    def _serve_with_joined(self, joins: Row) -> None:
        for row in self._table:
            if row is joins or len({*row.entries, *joins.entries}) < self.size:
                continue
            began = time.monotonic()
            with self._exact:
                error = joining.serve(self.transport, self._share, self.members, row, joins)
            if error is not None:
                return self._refuse(error)
            self._table.remove(row)
            self._fruitless = 0
            if row.request is not None:
                self._note_run(row.request, began)
            if joins.request is not None:
                self._sent[joins.request] = None  # The others are not stuck: its wait starts anew.

    def _settle_leftovers(self, heard: Heard) -> None:
        """Deals with the rows that can never be complete, or only with joined workers."""
        table, reasons = self._table, {message.stuck for _, message in heard.messages}
        ended = table.ranks(END_OF_TRAINING)
        training = [row for row in table if row.key != END_OF_TRAINING] if ended else []
        if training:
            # A worker that ends because of a signal gives that as its payload.
            ends = [row for row in table if row.key == END_OF_TRAINING]
            stops = [entry.payload for entry in ends[0].entries.values() if entry.payload]
            for reason in stops:
                self.on_stop(reason)
            self._refuse(self._endings.finished(ended, is_stopped=bool(stops)), training)
        if table.ranks(START_OF_TRAINING) and 0 in table.ranks(IMMEDIATE):
            starting = [row for row in table if row.key == START_OF_TRAINING]
            self._refuse(errors.PeerFinishedError("the chief does not train"), starting)
        joins = next((row for row in table if row.key == JOIN), None)
        if joins is not None:
            self._serve_with_joined(joins)
        has_news = heard.agreed or any(message.descriptions for _, message in heard.messages)
        if any(reasons) and not has_news:
            waits = self._share([request.label for request in self._sent])
            error = errors.DeadlockError(reports.deadlock(self.members, waits, self._deadlock_secs))
            # What a dataset has asked for may be all that holds the others up.
            self._refuse(error, self._prefetched() or (table if _DEADLOCKED in reasons else []))
            self._last_news = time.monotonic()

    def _prefetched(self) -> list[Row]:
        return [row for row in self._table if any(e.is_prefetched for e in row.entries.values())]

    def _refuse(self, error: errors.RunError, rows: Iterable[Row] | None = None) -> None:
        """Empties the table of these rows or of all, so that the workers can carry on.

        A failed `Session.run` waits for its other ops and may still start some. Their partners
        may never start, so everything else from those runs is refused as well.
        """
        if self._native_path is not None:
            self._native_path.begin_epoch()
        self.count_failed_runs(0)
        refused = list(self._unlisted) if rows is None else []
        if rows is None:
            rows = self._table
        for row in rows:
            self._table.remove(row)
            if row.request is not None:
                refused.append(row.request)
        self._tell_native_path(0)
        for request in refused:
            self._refused_steps[request.step_id] = error
            self._refuse_one(request, error)
        while len(self._refused_steps) > 64:
            del self._refused_steps[next(iter(self._refused_steps))]

    def _refuse_one(self, request: Request, error: errors.RunError) -> None:
        self._sent.pop(request, None)
        self._unlisted.pop(request, None)
        if isinstance(error, errors.PeerFinishedError):
            error = self._endings.tell(request, error)
        request.finish(error=error)

    # Deadlines and failures.

    def _watch(self, transferring: bool = True) -> None:
        """Raises if waiting any longer is pointless, and speaks up if it has been long."""
        if self.failure is not None and transferring:
            raise self.failure.again()
        self._endings.check_for_failure()
        self._endings.check_for_finish()
        for request, deadline in self._sent.items():
            if request.transfer.may_wait_for_ever and not transferring:
                continue
            limit = request.timeout_secs
            if deadline is None:
                deadline = self._sent[request] = (
                    Deadline(self._timeout_secs)
                    if limit is None
                    else Deadline(limit, "timeout_secs")
                )
            if limit is not None or request is next(iter(self._sent)):
                deadline.check(lambda: self._describe_wait(request, transferring))  # noqa: B023

        quiet_secs = self.quiet_secs
        if self._deadlock_secs is not None and self._sent and not transferring:
            waited = time.monotonic() - max(request.asked for request in self._sent)
            if min(waited, quiet_secs) > self._deadlock_secs + _OWN_REPORT_SECS:
                self._stall = time.monotonic(), [request.label for request in self._sent]
                self.on_stall()
        if self._round is not None:
            return
        if quiet_secs > LONGEST_PAUSE_SECS and any(r.is_abandoned() for r in self._sent):
            self._stuck = _CLOSING
        elif self._deadlock_secs is not None and quiet_secs > self._deadlock_secs:
            if len({rank for row in self._table for rank in row.entries}) == self.size:
                self._stuck = _DEADLOCKED

    def _watch_native_path(self, is_new: bool) -> None:
        """Does what `_watch` does, for a thread in the middle of one of the native path's sums."""
        if self.failure is not None:
            raise self.failure.again()
        # Over MPI, a worker may be done and gone while another still waits for a third.
        self._endings.check_for_failure(or_any_end=self.transport.name == "shm")
        if is_new:
            self._native_deadline = Deadline(self._timeout_secs)
        self._native_deadline.check(self._describe_transfer)

    def _describe_transfer(self, label: str = "a collective") -> str:
        silent = self.transport.unresponsive()
        self._endings.check_for_failure()  # One that has just given up does not answer either.
        who = self.members.locate(silent) if silent else "the other workers"
        return f"data from {who} in {label}: one of them may be frozen, or a host or link down"

    def _describe_wait(self, request: Request, transferring: bool) -> str:
        if transferring:
            return self._describe_transfer(request.label)
        awaited = (self._round is not None and self.transport.absent()) or self.transport.peers
        self._endings.check_for_failure()
        present = self._table.ranks(request.key)
        awaited = [rank for rank in awaited if rank not in present] or awaited
        return f"{self.members.locate(awaited)} to join {self.me} in {request.label}"

    def _as_failure(self, error: BaseException) -> errors.RunError:
        if isinstance(error, errors.RunError):
            return error
        return errors.PeerFailedError(f"{self.me} failed in a collective: {error!r}")

    def _give_up(self) -> None:
        """Hands the failure to every pending request, and to the peers."""
        error = self.failure
        assert error is not None
        if self._endings.announce(error):
            self.on_failure(error)
        while self._unsent:
            self._refuse_one(self._unsent.popleft(), error)
        for request in list(self._sent):
            self._refuse_one(request, error)
