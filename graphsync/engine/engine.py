"""Pairs the workers' requests by key, and runs each pair once all workers have made it.

In each round every worker announces its new requests. All therefore hold the same table of who
has asked for what, and draw the same conclusions from it in the same order: run this, refuse
that. A round begins when somebody has news, and a worker takes part only while it waits for
something, as nothing can complete without it anyway.

The thread that submits a request drives the rounds itself for a moment, which is all it takes
when the workers are in step. After that a background thread takes over.
"""

from __future__ import annotations

import collections
import functools
import marshal
import threading
import time
from typing import Any, Callable, Iterable, Sequence

from graphsync.engine import exchange, reports
from graphsync.engine.agreement import Entry, Row, Table
from graphsync.engine.endings import Endings
from graphsync.engine.request import END_OF_TRAINING, IMMEDIATE, START_OF_TRAINING, Request
from graphsync.engine.timeline import Recorder
from graphsync.transport.base import LONGEST_PAUSE_SECS, Transport
from graphsync.util import arrays, errors, threads
from graphsync.util.deadline import Deadline

_INLINE_SECS = 0.02
_HANDOVER_SECS = 0.0003
_QUIET_SECS = 0.001  # A wait shorter than this does not look for trouble.
_DEADLOCKED, _CLOSING = 1, 2  # Why a worker calls a round when it has no news.
_MARSHAL_VERSION = 2  # Readable by every Python.


class Engine:
    def __init__(
        self, transport: Transport, timeout_secs: float | None, deadlock_secs: float | None
    ) -> None:
        self.transport = transport
        self.rank, self.size = transport.rank, transport.size
        self.failure: errors.RunError | None = None
        self.on_failure: Callable[[errors.RunError], None] = lambda error: None
        self.recorder: Recorder | None = None
        self.failed_runs = 0
        self._timeout_secs = timeout_secs
        self._deadlock_secs = deadlock_secs
        self._share = functools.partial(exchange.share_object, transport)
        self._endings = Endings(transport)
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
        self._table = Table()
        self._offered: list[Request] | None = None
        self._completed = 0
        self._last_news = time.monotonic()
        self._stuck = 0
        self._refused_steps: dict[float | None, errors.RunError] = {}
        self._exact = arrays.exact_arithmetic()
        if self.size > 1:
            threads.start("engine", self._serve, self._on_thread_failure)

    def post(self, request: Request, asked: float | None = None) -> None:
        """Enters a request. Those that are posted together share their rounds."""
        request.asked = time.monotonic() if asked is None else asked
        self._unsent.append(request)

    def attend(self, request: Request) -> None:
        """Stays with a posted request only as long as it looks about to complete."""
        if request.done:
            return
        if not request.waits_inline:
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

    def complete(self, request: Request, asked: float | None = None) -> None:
        """Posts a request and waits for its end, in a thread that is free to wait."""
        breakage = self._native_path and self._native_path.breakage
        if breakage:
            self.fail(self._as_failure(breakage))
        self.post(request, asked)
        self.attend(request)
        try:
            request.wait()
        except BaseException as error:
            # The request cannot be taken back, and would pair with the peers' next call.
            self.fail(self._as_failure(error))
            raise

    def count_failed_runs(self, count: int) -> None:
        """A run that is tried again would be a step out, so the workers compare these counts."""
        self.failed_runs = count
        if self._native_path is not None:
            self._native_path.set_failed_runs(count)

    def fail(self, error: errors.RunError) -> None:
        """Makes every pending and later request raise `error`. Any thread may call it."""
        if self.failure is None:
            self.failure = error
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
                if (self._last_submit > first) if mine is None else mine.done:
                    break
                completed = self._completed
                if self._advance():
                    if mine in self._sent and not self._unsent and self._completed == completed:
                        break  # The peers wait for something else, and are not catching up.
                    began = time.monotonic()
                    continue
                waited = time.monotonic() - began
                if waited > _QUIET_SECS:
                    self._watch(transferring=False)
                at_most = LONGEST_PAUSE_SECS if mine is None else _INLINE_SECS - waited
                if at_most <= 0:
                    break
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
        transport = self.transport
        if self._offered is None:
            if not (self._unsent or self._stuck or len(transport.absent()) < self.size - 1):
                return False
            self._offer()
            if self._offered is None:
                return True
        messages = transport.collect()
        if messages is None:
            return False
        self._settle([marshal.loads(message) for message in messages])
        self._offered = None
        self._endings.rounds += 1
        return True

    def _offer(self) -> None:
        room = self.transport.message_bytes - 64
        requests, records = [], []
        while self._unsent:
            request = self._unsent[0]
            if request.step_id is not None and request.step_id in self._refused_steps:
                self._refuse_one(self._unsent.popleft(), self._refused_steps[request.step_id])
                continue
            payload = request.payload(self.transport.message_bytes // 2)
            flags = request.is_ambiguous, request.is_prefetched
            fields: Any = (request.key, request.signature(), request.hint, payload, *flags)
            record = marshal.dumps(fields, _MARSHAL_VERSION)
            room -= len(record) + 5
            if room < 0:
                break
            self._sent[self._unsent.popleft()] = None
            requests.append(request)
            records.append(record)
        if self._sent:
            self._offered = requests
            self.transport.offer(marshal.dumps((self._stuck, records), _MARSHAL_VERSION))
            self._stuck = 0

    # Acting on a round, as every other worker does.

    def _settle(self, messages: Sequence[tuple[int, list[bytes]]]) -> None:
        complete, ambiguous = [], []
        for rank, (_, records) in enumerate(messages):
            for number, record in enumerate(records):
                key, *fields = marshal.loads(record)
                entry = Entry(*fields)
                row, is_twin = self._table.enter(key, rank, entry)
                if rank == self.rank:
                    row.request = self._offered[number]  # type: ignore[index]
                if is_twin or entry.is_ambiguous:
                    ambiguous.append((rank, row))
                if len(row.entries) == self.size:
                    complete.append(row)
        if ambiguous:
            rank, row = ambiguous[0]
            label = self._share(row.request and row.request.label)[rank]
            return self._refuse(errors.MismatchError(reports.twice_at_once(rank, label)))
        for row in complete:
            error = self._execute(row)
            if error is not None:
                return self._refuse(error)
        if self._table:
            self._settle_leftovers(messages)

    def _execute(self, row: Row) -> errors.RunError | None:
        """Returns why the row's requests are no partners, if they are not."""
        request, entries = row.request, [row.entries[rank] for rank in range(self.size)]
        assert request is not None
        signatures, hints, payloads, *_ = zip(*entries)
        if signatures.count(signatures[0]) < self.size:
            labels, terms = zip(*self._share((request.label, request.terms())))
            return errors.MismatchError(reports.mismatch(labels, terms))
        error = request.examine(self._share) if hints.count(hints[0]) < self.size else None
        if error is not None:
            return error
        if self.failed_runs and row.key == IMMEDIATE:
            self.count_failed_runs(0)  # The workers have met at one place in the script.
        began = time.monotonic()
        with self._exact:
            request.execute(self.transport, payloads)
        if self.recorder is not None:
            self.recorder.record(request, began)
        self._table.remove(row)
        del self._sent[request]
        self._completed += 1
        self._endings.forget_refusals()
        return None

    def _settle_leftovers(self, messages: Sequence[tuple[int, list[bytes]]]) -> None:
        table = self._table
        for request in self._offered or ():
            request.nudge()
        ended = table.ranks(END_OF_TRAINING)
        training = [row for row in table if row.key != END_OF_TRAINING] if ended else []
        if training:
            self._refuse(self._endings.finished(ended), training)
        if table.ranks(START_OF_TRAINING) and 0 in table.ranks(IMMEDIATE):
            starting = [row for row in table if row.key == START_OF_TRAINING]
            self._refuse(errors.PeerFinishedError("the chief does not train"), starting)
        if any(records for _, records in messages):
            self._last_news = time.monotonic()
        elif any(stuck for stuck, _ in messages):
            waits = self._share([request.label for request in self._sent])
            error = errors.DeadlockError(reports.deadlock(waits, self._deadlock_secs))
            # What a dataset has asked for may be all that holds the others up.
            is_deadlock = any(stuck == _DEADLOCKED for stuck, _ in messages)
            self._refuse(error, self._prefetched() or (table if is_deadlock else []))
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
        for row in self._table if rows is None else rows:
            self._table.remove(row)
            if row.request is not None:
                del self._sent[row.request]
                self._refused_steps[row.request.step_id] = error
                self._refuse_one(row.request, error)
        while len(self._refused_steps) > 64:
            del self._refused_steps[next(iter(self._refused_steps))]

    def _refuse_one(self, request: Request, error: errors.RunError) -> None:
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
            limit = request.timeout_secs
            if deadline is None:
                deadline = self._sent[request] = (
                    Deadline(self._timeout_secs)
                    if limit is None
                    else Deadline(limit, "timeout_secs")
                )
            if limit is not None or request is next(iter(self._sent)):
                deadline.check(lambda: self._describe_wait(request, transferring))  # noqa: B023

        if self._offered is not None:
            return
        quiet_secs = time.monotonic() - self._last_news
        if quiet_secs > LONGEST_PAUSE_SECS and any(r.is_abandoned() for r in self._sent):
            self._stuck = _CLOSING
        elif self._deadlock_secs is not None and quiet_secs > self._deadlock_secs:
            if len({rank for row in self._table for rank in row.entries}) == self.size:
                self._stuck = _DEADLOCKED

    def _watch_native_path(self, is_new: bool) -> None:
        """As `_watch`, for a thread in the middle of one of the native path's sums."""
        if self.failure is not None:
            raise self.failure.again()
        self._endings.check_for_failure(or_any_end=True)
        if is_new:
            self._native_deadline = Deadline(self._timeout_secs)
        self._native_deadline.check(lambda: "the other workers' data: one of them may be frozen")

    def _describe_wait(self, request: Request, transferring: bool) -> str:
        if transferring:
            return f"the other workers' data in {request.label}: a host or link may be down"
        awaited = self.transport.absent() if self._offered is not None else self.transport.peers
        present = self._table.ranks(request.key)
        awaited = [rank for rank in awaited if rank not in present] or awaited
        return f"{reports.name_workers(awaited)} to join worker {self.rank} in {request.label}"

    def _as_failure(self, error: BaseException) -> errors.RunError:
        if isinstance(error, errors.RunError):
            return error
        return errors.PeerFailedError(f"worker {self.rank} failed in a collective: {error!r}")

    def _give_up(self) -> None:
        """Hands the failure to every pending request, and to the peers."""
        error = self.failure
        assert error is not None
        if self._endings.announce(error):
            self.on_failure(error)
        while self._unsent:
            self._refuse_one(self._unsent.popleft(), error)
        for request in self._sent:
            self._refuse_one(request, error)
        self._sent.clear()
