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
import itertools
import marshal
import threading
import time
from typing import Any, Callable, Hashable, Sequence

from graphsync.engine import exchange, reports
from graphsync.engine.request import Request
from graphsync.engine.timeline import Recorder
from graphsync.transport.base import EXIT_STATUS_BYTES, LONGEST_PAUSE_SECS, Transport
from graphsync.util import arrays, errors
from graphsync.util.log import Deadline

# A worker that waits under this key has ended its training loop, and will ask for nothing else.
END_OF_TRAINING = "end of training"

_INLINE_SECS = 0.02
_HANDOVER_SECS = 0.0003
_QUIET_SECS = 0.001  # A wait shorter than this does not look for trouble.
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
        self._timeout_secs = timeout_secs
        self._deadlock_secs = deadlock_secs
        transport.watch = self._watch
        self._native_path = transport.native_path
        self._native_path_deadline = Deadline(timeout_secs)
        if self._native_path is not None:
            self._native_path.watch = self._watch_native_path

        self._unsent: collections.deque[Request] = collections.deque()
        self._work = threading.Event()
        self._last_submit = 0.0
        self._serving = False
        self._driving = threading.Lock()
        # The rest belongs to the thread that holds _driving.
        self._sent: dict[Request, Deadline | None] = {}
        self._table: dict[Hashable, list[list[Any]]] = {}
        self._offered: list[Request] | None = None
        self._rounds = 0
        self._completed = 0
        self._last_news = time.monotonic()
        self._stuck = False
        self._announced = False
        self._failed_runs: dict[float | None, errors.RunError] = {}
        self._exact = arrays.exact_arithmetic()
        if self.size > 1:
            threading.Thread(target=self._serve, name="graphsync", daemon=True).start()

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

    def call(self, request: Request) -> Any:
        self.post(request)
        self.attend(request)
        try:
            request.wait()
        except BaseException as error:
            # The request cannot be taken back, and would pair with the peers' next call.
            self.fail(self._own_failure(error))
            raise
        return request.outcome()

    def take_over(self, request: Request, asked: float) -> None:
        """Sees a request through that the native path has left. The calling thread is free to wait."""
        breakage = self._native_path and self._native_path.breakage
        if breakage:
            is_ours = isinstance(breakage, errors.RunError)
            self.fail(breakage if is_ours else self._own_failure(breakage))  # type: ignore[arg-type]
        self.post(request, asked)
        self.attend(request)
        request.wait()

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
                self._raise_if_a_peer_has_failed()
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
        except errors.RunError as error:
            self.fail(error)
        except BaseException as error:
            self.fail(self._own_failure(error))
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
        self._rounds += 1
        return True

    def _offer(self) -> None:
        room = self.transport.message_bytes - 64
        requests, records = [], []
        while self._unsent:
            request = self._unsent[0]
            if request.run is not None and request.run in self._failed_runs:
                self._unsent.popleft().finish(error=self._failed_runs[request.run])
                continue
            note = request.note(self.transport.message_bytes // 2)
            fields: Any = (
                request.key,
                (request.signature, request.context[0], request.updates),
                note,
            )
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
            self._stuck = False

    def _settle(self, messages: Sequence[tuple[bool, list[bytes]]]) -> None:
        """Enters a round's news in the table, and acts on it as every other worker does."""
        table, size = self._table, self.size
        complete = []
        for rank, (_, records) in enumerate(messages):
            for number, record in enumerate(records):
                key, signature, note = marshal.loads(record)
                rows = table.setdefault(key, [])
                # A row has a cell for each worker, and then our own request.
                for row in rows:
                    if row[rank] is None:
                        break
                else:
                    row = [None] * (size + 1)
                    rows.append(row)
                row[rank] = (signature, note)
                if rank == self.rank:
                    row[size] = self._offered[number]  # type: ignore[index]
                if None not in row:
                    complete.append(key)
        agreed, disputed = [], None
        for key in complete:
            *cells, request = table[key][0]
            signatures, notes = zip(*cells)
            if signatures.count(signatures[0]) < size:
                disputed = request
                break
            agreed.append((request, notes))
            del table[key][0]
            if not table[key]:
                del table[key]
        for kind, group in itertools.groupby(agreed, lambda pair: type(pair[0])):
            self._execute(kind, list(group))
        if disputed is not None:
            self._refuse_mismatch(disputed)
        if table:
            self._settle_leftovers(messages)

    def _execute(self, kind: type[Request], group: Sequence[tuple[Request, Any]]) -> None:
        began = time.monotonic()
        with self._exact:
            results = kind.execute_all(self.transport, group)
        self._completed += len(group)
        if self.recorder is not None:
            self.recorder.record([request for request, _ in group], began)
        for (request, _), result in zip(group, results):
            del self._sent[request]
            request.finish(result)

    def _settle_leftovers(self, messages: Sequence[tuple[bool, list[bytes]]]) -> None:
        for request in self._offered or ():
            request.nudge()
        if END_OF_TRAINING in self._table and len(self._table) > 1:
            row = self._table[END_OF_TRAINING][0]
            ended = [rank for rank in range(self.size) if row[rank] is not None]
            self._refuse(errors.PeerFinishedError(reports.finished(ended)), keep=END_OF_TRAINING)
        if any(records for _, records in messages):
            self._last_news = time.monotonic()
        elif any(stuck for stuck, _ in messages):
            waits = exchange.share_object(self.transport, [request.label for request in self._sent])
            self._refuse(errors.DeadlockError(reports.deadlock(waits, self._deadlock_secs)))

    def _refuse_mismatch(self, request: Request) -> None:
        operation, *values = request.terms()
        terms = [
            operation,
            *request.context.terms,
            *values,
            (reports.UPDATES, str(request.updates)),
        ]
        labels, all_terms = zip(*exchange.share_object(self.transport, (request.label, terms)))
        self._refuse(errors.MismatchError(reports.mismatch(labels, all_terms)))

    def _refuse(self, error: errors.RunError, keep: Hashable = None) -> None:
        """Empties the table, so that the workers can carry on from a clean slate.

        A failed `Session.run` waits for its other ops and may still start some. Their partners
        may never start, so everything else from those runs is refused as well.
        """
        if self._native_path is not None:
            self._native_path.begin_epoch()
        for key in [key for key in self._table if key != keep]:
            for *_, request in self._table.pop(key):
                if request is not None:
                    del self._sent[request]
                    self._failed_runs[request.run] = error
                    request.finish(error=error)
        while len(self._failed_runs) > 64:
            del self._failed_runs[next(iter(self._failed_runs))]

    def _watch(self, transferring: bool = True) -> None:
        """Raises if waiting any longer is pointless, and speaks up if it has been long."""
        if self.failure is not None and transferring:
            raise self.failure.again()
        self._raise_if_a_peer_has_failed()
        finished = self._finished_peers()
        if finished:
            raise errors.PeerFinishedError(reports.finished(finished))

        for request, deadline in self._sent.items():
            if deadline is None:
                limit = request.timeout_secs
                deadline = self._sent[request] = (
                    Deadline(self._timeout_secs)
                    if limit is None
                    else Deadline(limit, "timeout_secs")
                )
            if request is next(iter(self._sent)) or request.timeout_secs is not None:
                deadline.check(lambda: self._describe_wait(request, transferring))  # noqa: B023

        if self._deadlock_secs is not None and self._offered is None:
            if time.monotonic() - self._last_news > self._deadlock_secs:
                rows = [row for rows in self._table.values() for row in rows]
                self._stuck = all(any(row[rank] for row in rows) for rank in range(self.size))

    def _raise_if_a_peer_has_failed(self) -> None:
        for _, _, reason in self._read_exit_statuses():
            if reason is not None:
                raise errors.PeerFailedError(reason.decode(errors="ignore"))

    def _watch_native_path(self, is_new: bool) -> None:
        """As `_watch`, for a thread in the middle of one of the native path's sums."""
        if self.failure is not None:
            raise self.failure.again()
        for rank, _, reason in self._read_exit_statuses():
            text = f"worker {rank} left in the middle of an allreduce"
            raise errors.PeerFailedError(reason.decode(errors="ignore") if reason else text)
        if is_new:
            self._native_path_deadline = Deadline(self._timeout_secs)
        self._native_path_deadline.check(
            lambda: "the other workers' data: one of them may be frozen"
        )

    def _describe_wait(self, request: Request, transferring: bool) -> str:
        if transferring:
            return f"the other workers' data in {request.label}: a host or link may be down"
        awaited = self.transport.absent() if self._offered is not None else self.transport.peers
        for row in self._table.get(request.key, ())[:1]:
            awaited = [rank for rank in awaited if row[rank] is None] or awaited
        return f"{reports.name_workers(awaited)} to join worker {self.rank} in {request.label}"

    def _own_failure(self, error: BaseException) -> errors.RunError:
        return errors.PeerFailedError(f"worker {self.rank} failed in a collective: {error!r}")

    def _give_up(self) -> None:
        """Hands the failure to every pending request, and to the peers."""
        error = self.failure
        assert error is not None
        if not self._announced:
            self._announced = True
            if not isinstance(error, errors.PeerFinishedError):
                self._announce(str(error).encode(errors="replace")[: EXIT_STATUS_BYTES - 64])
                self.on_failure(error)
            elif not self._finished_peers():  # The first to finish is the one to name.
                self._announce(None)
        while self._unsent:
            self._unsent.popleft().finish(error=error)
        for request in self._sent:
            request.finish(error=error)
        self._sent.clear()

    def _announce(self, reason: bytes | None) -> None:
        self.transport.announce(marshal.dumps((self._rounds, reason), _MARSHAL_VERSION))

    def _read_exit_statuses(self) -> list[tuple[Any, ...]]:
        """For each peer that has left: its rank, the rounds it completed, and why it failed."""
        exit_statuses = sorted(self.transport.exit_statuses().items())
        return [(rank, *marshal.loads(notice)) for rank, notice in exit_statuses]

    def _finished_peers(self) -> list[int]:
        """Those that left before the current round; one that completed it has done its part."""
        exit_statuses = (
            self._read_exit_statuses()
        )  # One may be new since they were searched for failures.
        return [
            rank for rank, rounds, why in exit_statuses if why is None and rounds <= self._rounds
        ]
